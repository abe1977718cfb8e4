from __future__ import annotations

from pathlib import Path

import click

from trtbuild.cli import common


@click.group("export")
def command() -> None:
    """Lay an engine out for a server."""


@command.command()
@click.argument("engine", type=common.PATH)
@common.output("The model repository.")
@click.option("--name", help="The model's name.  [default: the engine's]")
@click.option("--python", is_flag=True, help="Use Triton's Python back end even for a stock plan.")
@click.option("--assume-batch", is_flag=True, help="The first axis is a batch, though not proved.")
def triton(engine: Path, output: Path, name: str | None, **options: bool) -> None:
    """Write a model for Triton Inference Server."""
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.triton import export_triton

    with reporting():
        click.echo(export_triton(engine, output, name, **options))
