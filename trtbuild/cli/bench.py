from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtbuild.artifact.edges import Edges
from trtbuild.cli import common
from trtbuild.errors import CheckError, InputError, printable

if TYPE_CHECKING:
    from trtbuild.api.bench import Benchmark
    from trtbuild.runtime.bench import Timing


_WIDEST = 48
"""The characters of a kernel's name that a terminal is shown."""


def _numbers(context: click.Context, param: click.Parameter, text: str | None) -> list[int]:
    try:
        return [] if text is None else [*map(int, text.split(","))]
    except ValueError as error:
        raise click.BadParameter(f"'{text}' is not a list of numbers, such as 1,2,4") from error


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
@click.option(
    "--streams",
    callback=_numbers,
    metavar="N,N",
    help="Also measure the throughput with so many streams, as in 1,2,4.",
)
@click.option("--profile", is_flag=True, help="Also give each kernel's time, with its ONNX nodes.")
@click.option("--baseline", type=common.PATH, help="An earlier `bench --json`; exit 1 if slower.")
@click.option("--max-regression", default="5%", show_default=True, help="The slowdown allowed.")
@common.image_options
@common.session_options
@common.report_options
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], as_json: bool, verbose: bool, **options: Any
) -> None:
    """Time an engine on samples, or at its profile's corners.

    Further engines among DATA are timed too, and set beside it.
    """
    from trtbuild import serial
    from trtbuild.api.bench import against, bench, read_benchmark
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.reports import Outcome
    from trtbuild.shapes.ranges import Point
    from trtbuild.shapes.syntax import share

    engines = [engine, *(Path(text) for text in data if _is_engine(text))]
    data = tuple(text for text in data if not _is_engine(text))
    if engines[1:]:
        return _side_by_side(engines, data, as_json, verbose, options)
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
    return None


def _is_engine(text: str) -> bool:
    from trtbuild.artifact.storage import ENGINE_SUFFIXES

    return Path(text).suffix.lower() in ENGINE_SUFFIXES and not Path(text).is_dir()


def _side_by_side(
    engines: list[Path],
    data: tuple[str, ...],
    as_json: bool,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    from trtbuild import serial
    from trtbuild.api.bench import bench
    from trtbuild.artifact.storage import read_manifest
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.reports import Outcome
    from trtbuild.shapes.ranges import Point

    del options["max_regression"]
    if options.pop("baseline"):
        raise InputError("--baseline is for one engine", hint="time each against its own")
    report = common.reporter("bench", options, *engines, data=data)
    samples = common.samples(data, options) or None
    edges = {str(e): read_manifest(e).edges for e in engines}  # A missing one is refused at once.
    with reporting(verbose) as progress:
        timing: dict[str, Any] = options | {"progress": progress, "profile": False}
        profiling: dict[str, Any] = timing | {"profile": True, "iterations": 1, "streams": ()}
        results = {str(engine): bench(engine, samples, **timing) for engine in engines}
        for name in results if options["profile"] else ():  # Last, as CUPTI slows launches.
            profiled = bench(name, samples, **profiling).timings
            pairs = zip(results[name].timings, profiled, strict=True)
            timings = [replace(timed, profile=own.profile) for timed, own in pairs]
            results[name] = replace(results[name], timings=timings)
    click.echo(serial.dumps(results).rstrip() if as_json else comparison(results, edges))
    for name, result in () if as_json else results.items():
        for text in _details(result):
            click.echo(f"\n{name}: {text}")
    report(
        [
            Outcome(f"{name}: {Point(t.shapes)}", f"{t.device.p50} µs", True)
            for name, result in results.items()
            for t in result.timings
        ]
    )


def comparison(results: Mapping[str, Benchmark], edges: Mapping[str, Edges | None]) -> str:
    """Return a row for each engine at each shape, with its time over that of the first there."""
    from trtbuild.cli.summaries import table
    from trtbuild.shapes.ranges import Point

    at: dict[Point, list[tuple[str, Timing]]] = {}
    for name, result in results.items():
        own = edges.get(name) or Edges()  # So that one with --preprocess meets one without.
        for timing in result.timings:
            at.setdefault(own.point(Point(timing.shapes), in_model=True), []).append((name, timing))
    rows: list[tuple[object, ...]] = [
        ("engine", "p50 µs", "ratio", "with copies", "ratio", "shapes")
    ]
    for point, timed in at.items():
        first = timed[0][1]
        for name, t in timed:
            pairs = ((t.device.p50, first.device.p50), (t.host.p50, first.host.p50))
            cells = (
                c
                for time, base in pairs
                for c in (time, f"{time / base:.2f}" if timed[1:] else "-")
            )
            rows.append((name, *cells, point))
    return f"on {next(iter(results.values())).gpu}\n{table(rows, '  ')}"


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
    return "\n\n".join([f"{heading}\n{table(rows, '  ')}", *_details(result)])


def _details(result: Benchmark) -> Iterator[str]:
    from trtbuild.cli.summaries import table
    from trtbuild.project import profiles
    from trtbuild.shapes.ranges import Point

    if rates := [
        (each.streams, f"{each.device:,.0f}", f"{each.with_copies:,.0f}", Point(t.shapes))
        for t in result.timings
        for each in t.throughput or ()
    ]:
        yield "Throughput\n" + table(
            [("streams", "calls/s", "with copies", "shapes"), *rates], "  "
        )
    for timing in result.timings:
        if found := timing.profile:
            rows: list[tuple[str, ...]] = [profiles.HEADINGS]
            for row in found.rows:
                *figures, name = profiles.cells(found, row)
                name = name if len(name) <= _WIDEST else f"{name[: _WIDEST - 18]}...{name[-15:]}"
                more = f" and {len(row.nodes) - 3:,} more" * (len(row.nodes) > 3)
                rows.append((*figures, name, ", ".join(row.nodes[:3]) + more))
            title = printable(f"Profile at {Point(timing.shapes)}")
            yield "\n".join([title, table(rows, "  "), *profiles.totals(timing)])
