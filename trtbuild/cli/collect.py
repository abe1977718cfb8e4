from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common


def _shard(context: click.Context, param: click.Parameter, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise click.BadParameter("give I/N, as in 1/4")
    return int(match[1]), int(match[2])


@click.command("collect", cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("model", type=common.PATH)
@common.data_argument()
@common.output(
    "The range file. Its statistics go beside it.",
    default="shape_range_info.pbtxt",
    show_default=True,
)
@click.option("--append", is_flag=True, help="Add to what the range file holds.")
@click.option(
    "--calibrate",
    is_flag=True,
    help="Also keep what --precision int8 and fp8 need, with a few whole samples, beside it.",
)
@click.option(
    "--magnitude-samples",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    metavar="N",
    help="Of the samples that repeat a shape, run at most N, evenly spread, for their magnitudes.",
)
@click.option("--all-magnitudes", is_flag=True, help="Run every sample.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Run N samples at once."
)
@click.option(
    "--shard",
    default="0/1",
    callback=_shard,
    metavar="I/N",
    help="Take the I-th of every N samples; `ranges merge` joins the shards.",
)
@common.image_options
def command(
    model: Path,
    data: tuple[str, ...],
    output: Path,
    magnitude_samples: int,
    all_magnitudes: bool,
    **options: Any,
) -> None:
    """Run a model on real samples, and save every tensor's range."""
    from trtbuild.api.collect import collect
    from trtbuild.cli.summaries import collection_summary
    from trtbuild.cli.terminal import reporting

    with reporting() as progress:
        limit = None if all_magnitudes else magnitude_samples
        collection = collect(
            model,
            common.samples(data, options),
            output,
            magnitude_samples=limit,
            progress=progress,
            **options,
        )
    click.echo(f"{output}: {collection_summary(collection)}")
