from __future__ import annotations

from pathlib import Path

import click

from trtbuild.cli import common
from trtbuild.errors import InputError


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
@click.option(
    "--core-only",
    is_flag=True,
    help="Only what TRTBUILD_LIBRARY needs, for bundles. It needs no headers.",
)
def compile_(output: Path, include: Path | None, core_only: bool) -> None:
    """Compile the native plugin library, with $CXX or the system's C++ compiler.

    Give it to `build --plugin-library`, and load it where the plan runs.
    """
    from trtbuild.plugins.native.library import compile_library

    if core_only and include:
        raise InputError("--core-only uses no headers", hint="leave --include out")
    headers = compile_library(output, include, core_only=core_only)
    kind = f"with the headers in {headers}" if headers else "for bundles only"
    click.echo(f"{output}: {output.stat().st_size >> 10} KiB, {kind}")
