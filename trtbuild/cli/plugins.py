from __future__ import annotations

from pathlib import Path

import click

from trtbuild.cli import common


@click.group("plugins")
def command() -> None:
    """Make the library that runs our plugins with no Python."""


@command.command("compile")
@common.output("The library, such as libtrtbuild_plugins.so.")
@click.option(
    "--include",
    type=common.PATH,
    metavar="DIR",
    help="TensorRT's headers.  [default: the usual places]",
)
def compile_(output: Path, include: Path | None) -> None:
    """Compile the native plugin library, with $CXX or the system's C++ compiler.

    Give it to `build --plugin-library`, and load it where the plan runs.
    """
    from trtbuild.plugins.native.library import compile_library

    headers = compile_library(output, include)
    click.echo(f"{output}: {output.stat().st_size >> 10} KiB, with the headers in {headers}")
