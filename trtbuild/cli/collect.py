from __future__ import annotations

from pathlib import Path

import click

from trtbuild.cli import common


@click.command("collect", epilog=common.DATA_HELP)
@click.argument("model", type=common.PATH)
@common.data_argument()
@click.option(
    "-o",
    "--output",
    type=common.PATH,
    default="shape_range_info.pbtxt",
    show_default=True,
    help="The range file. Its statistics go beside it.",
)
@click.option("--append", is_flag=True, help="Add to what the range file holds.")
@click.option(
    "--magnitude-samples",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    metavar="N",
    help="Of the samples that repeat a shape, run at most N, evenly spread, for their magnitudes.",
)
@click.option("--all-magnitudes", is_flag=True, help="Run every sample.")
def command(
    model: Path,
    data: tuple[str, ...],
    output: Path,
    append: bool,
    magnitude_samples: int,
    all_magnitudes: bool,
) -> None:
    """Run a model on real samples, and save every tensor's range."""
    from trtbuild.cli.summaries import collection_summary
    from trtbuild.cli.terminal import reporting
    from trtbuild.pipeline.collect import collect

    with reporting() as progress:
        limit = None if all_magnitudes else magnitude_samples
        collection = collect(
            model, data, output, append=append, magnitude_samples=limit, progress=progress
        )
    click.echo(f"{output}: {collection_summary(collection)}")
