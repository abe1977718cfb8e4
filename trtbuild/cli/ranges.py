from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common
from trtbuild.errors import CheckError


@click.group("ranges")
def command() -> None:
    """Merge, compare and check range files. Needs no GPU."""


@command.command()
@click.argument("files", nargs=-1, required=True, type=common.PATH)
@common.output("It may be one of FILES.")
def merge(files: tuple[Path, ...], output: Path) -> None:
    """Join range files, in any order."""
    from trtbuild import ownership
    from trtbuild.api.inputs import files_read
    from trtbuild.cli.summaries import collection_summary
    from trtbuild.cli.terminal import reporting
    from trtbuild.files import locked
    from trtbuild.shapes import merging
    from trtbuild.shapes.statistics import Collection

    others = [file for file in files if file.resolve() != output.resolve()]
    ownership.check_outputs([(output, ownership.RANGES)], files_read(*others))
    is_update = len(others) < len(files)
    with reporting(), locked(output) if is_update else nullcontext():
        merged = merging.merge([*map(Collection.read, files)])
        merged.write(output)
    click.echo(f"{output}: {collection_summary(merged)}")


@command.command()
@click.argument("before", type=common.PATH)
@click.argument("after", type=common.PATH)
@click.option("--all", "everything", is_flag=True, help="List every tensor, not only the inputs.")
@common.as_json
def diff(before: Path, after: Path, everything: bool, as_json: bool) -> None:
    """List the ranges that differ; exit 1 if any do."""
    from trtbuild import serial
    from trtbuild.cli.summaries import count, table
    from trtbuild.shapes import merging
    from trtbuild.shapes.ranges import CORNERS, Range, format_shape
    from trtbuild.shapes.statistics import Collection

    def cells(bounds: Range | None) -> list[str]:
        if bounds is None:
            return ["absent"] * 3
        values = [f" = {list(bounds.values.at(c))}" if bounds.values else "" for c in CORNERS]
        return [format_shape(bounds.at(c)) + text for c, text in zip(CORNERS, values, strict=True)]

    old, new = Collection.read(before), Collection.read(after)
    changes = merging.diff(old.ranges, new.ranges)
    inputs = [change for change in changes if change.name in (*old.inputs, *new.inputs)]
    shown = changes if everything or not inputs else inputs
    rows = [
        [
            c.name,
            *(
                a if a == b else f"{a} -> {b}"
                for a, b in zip(cells(c.before), cells(c.after), strict=True)
            ),
        ]
        for c in shown
    ]
    lines = [f"the ranges of {count(len(changes), 'tensor')} differ"]
    lines += [table([["tensor", *CORNERS], *rows], "  ")] if rows else []
    lines += ["  --all lists those that are not inputs"] if len(shown) < len(changes) else []
    click.echo(serial.dumps(changes).rstrip() if as_json else "\n".join(lines))
    click.get_current_context().exit(CheckError.exit_status if changes else 0)


@command.command(cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("source", metavar="RANGES_OR_ENGINE", type=common.PATH)
@common.data_argument()
@click.option("--model", type=common.PATH, help="Names the inputs, if nothing else does.")
@common.image_options
@common.report_options
def covers(
    source: Path, data: tuple[str, ...], model: Path | None, as_json: bool, **options: Any
) -> None:
    """Check that samples lie within the ranges; exit 1 if not."""
    from trtbuild import serial
    from trtbuild.api import covers as coverage
    from trtbuild.cli.summaries import count, table
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.reports import Outcome

    report = common.reporter("ranges covers", options, source, model, data=data)
    with reporting() as progress:
        found = coverage.covers(
            source, common.samples(data, options), model=model, progress=progress
        )

    def share(samples: int) -> str:
        percent = 100 * samples / found.samples
        return f"{samples:,} of {count(found.samples, 'sample')} ({percent:.3g}%)"

    details = [
        f"{'element' if s.is_value else 'axis'} {s.axis} of {s.input} is "
        f"{'above' if s.bound == 'max' else 'below'} the {s.bound} of {s.limit} "
        f"in {share(s.samples)}, as far as {s.furthest}"
        for s in found.shortfalls
    ]
    status = (
        f"covers all {count(found.samples, 'sample')}"
        if found
        else f"{share(found.outside)} are outside"
    )
    lines = [f"{source}: {status}", *table(([line] for line in details), "  ").splitlines()]
    click.echo(serial.dumps(found).rstrip() if as_json else "\n".join(lines))
    report([Outcome(str(source), status, bool(found), details)])
    if not found:
        raise CheckError(
            f"{source} does not cover the samples",
            hint="add them with `trtbuild collect --append`, and build again",
        )
