from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common


@click.command("bench", epilog=common.DATA_HELP)
@click.argument("engine", type=common.PATH)
@common.data_argument(required=False)
@click.option("--iterations", type=click.IntRange(1), default=200, show_default=True)
@click.option(
    "--shapes",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    help="How many of DATA's commonest shapes to time.",
)
@click.option("--graphs/--no-graphs", default=True, help="Replay CUDA graphs.")
@common.session_options
@common.as_json
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], as_json: bool, verbose: bool, **options: Any
) -> None:
    """Time an engine on samples, or at its profile's corners."""
    from trtbuild import records
    from trtbuild.cli.summaries import mebibytes, table
    from trtbuild.cli.terminal import reporting
    from trtbuild.pipeline.bench import bench
    from trtbuild.shapes.ranges import Point

    with reporting(verbose) as progress:
        result = bench(engine, data or None, progress=progress, **options)
    if as_json:
        click.echo(records.dumps(result), nl=False)
        return
    rows: list[tuple[object, ...]] = [
        ("p50 µs", "p99 µs", "with copies", "first call ms", "shapes")
    ]
    rows += [
        (t.device.p50, t.device.p99, t.host.p50, t.first_call_ms, Point(t.shapes))
        for t in result.timings
    ]
    click.echo(
        f"{engine}: on {result.gpu}, with {mebibytes(result.context_memory)} of context memory"
    )
    click.echo(table(rows, "  "))
