from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtbuild.cli import common
from trtbuild.errors import CheckError

if TYPE_CHECKING:
    from trtbuild.api.bench import Benchmark


@click.command("bench", cls=common.Sectioned, epilog=common.DATA_HELP)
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
@click.option("--baseline", type=common.PATH, help="An earlier `bench --json`; exit 1 if slower.")
@click.option("--max-regression", default="5%", show_default=True, help="The slowdown allowed.")
@common.image_options
@common.session_options
@common.report_options
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], as_json: bool, verbose: bool, **options: Any
) -> None:
    """Time an engine on samples, or at its profile's corners."""
    from trtbuild import serial
    from trtbuild.api.bench import against, bench, read_benchmark
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.reports import Outcome
    from trtbuild.shapes.ranges import Point
    from trtbuild.shapes.syntax import share

    allowed = share(options.pop("max_regression"), "--max-regression")
    baseline = (path := options.pop("baseline")) and read_benchmark(path)
    report = common.reporter(f"bench {engine}", options, engine, path, data=data)
    samples = common.samples(data, options)
    with reporting(verbose) as progress:
        result = bench(engine, samples if data else None, progress=progress, **options)
        compared = against(baseline, result, allowed) if baseline else []
    click.echo(serial.dumps(result).rstrip() if as_json else f"{engine}: {summary(result)}")
    outcomes = [
        Outcome(
            str(Point(r.shapes)),
            f"{r.after} µs",
            r.passed,
            [f"{r.after / r.before - 1:+.1%} from {r.before} µs"],
        )
        for r in compared
    ]
    report(
        outcomes
        or [Outcome(str(Point(t.shapes)), f"{t.device.p50} µs", True) for t in result.timings]
    )
    if slower := [f"{o.name}: {o.status}, {o.details[0]}" for o in outcomes if not o.passed]:
        raise CheckError(
            f"{engine} is more than {allowed:.1%} slower than the baseline",
            *slower,
            hint="if that is expected, save a new baseline with --json",
        )


def summary(result: Benchmark) -> str:
    from trtbuild.cli.summaries import mebibytes, table
    from trtbuild.shapes.ranges import Point

    rows: list[tuple[object, ...]] = [
        ("p50 µs", "p99 µs", "with copies", "first call ms", "shapes")
    ]
    rows += [
        (t.device.p50, t.device.p99, t.host.p50, t.first_call_ms, Point(t.shapes))
        for t in result.timings
    ]
    heading = f"on {result.gpu}, with {mebibytes(result.context_memory)} of context memory"
    return f"{heading}\n{table(rows, '  ')}"
