from __future__ import annotations

from pathlib import Path
from typing import Any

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
@click.option(
    "--plugin-library",
    "plugin_libraries",
    type=common.PATH,
    multiple=True,
    metavar="FILE",
    help="A library of the engine's, to copy.  [default: those beside it]",
)
@click.option(
    "--warmup",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Warm up with the N commonest collected shapes, and each profile's opt.",
)
@click.option("--ranges", type=common.PATH, help="For --warmup.  [default: the engine's]")
@click.option("--dynamic-batching", is_flag=True, help="Let Triton join clients' requests.")
@click.option(
    "--max-queue-delay",
    type=click.IntRange(0, 2**63),
    metavar="MICROSECONDS",
    help="How long a request may wait to be joined.  [default: 0]",
)
def triton(engine: Path, output: Path, name: str | None, **options: Any) -> None:
    """Write a model for Triton Inference Server."""
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.triton import export_triton

    with reporting():
        click.echo(export_triton(engine, output, name, **options))
