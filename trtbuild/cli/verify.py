from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtbuild.cli import common
from trtbuild.errors import CheckError

if TYPE_CHECKING:
    from trtbuild.api.verify import Verification

_LISTED = 10


@click.command("verify", cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("engine", type=common.PATH)
@common.data_argument()
@click.option("--model", type=common.PATH, help="Compare with this model under ONNX Runtime.")
@click.option("--expected", type=common.PATH, help="Compare with a folder that `run` wrote.")
@click.option("--against", type=common.PATH, help="Compare with another engine.")
@click.option(
    "--class-axis",
    type=int,
    metavar="N",
    help="For top classes and rows' cosines.  [default: the last, or 1 if there are 4 or more]",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The relative error allowed.  [default: by the engine's precision]",
)
@click.option("--corners/--no-corners", default=True, help="Also check min, opt and max.")
@click.option("--bisect", is_flag=True, help="Name the first tensor that differs from the model's.")
@click.option(
    "--loads",
    type=click.IntRange(1),
    help="How often to load the engine.  [default: 2 if its kernels are specialised, or else 1]",
)
@common.image_options
@common.session_options
@common.report_options
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], as_json: bool, verbose: bool, **options: Any
) -> None:
    """Check an engine's answers; exit 1 on a mismatch or a NaN."""
    from trtbuild import serial
    from trtbuild.api.verify import verify
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.reports import Outcome

    folders = [*data, *map(str, filter(None, [options["expected"]]))]
    files = engine, options["model"], options["against"]
    report = common.reporter(f"verify {engine}", options, *files, data=folders)
    samples = common.samples(data, options)
    with reporting(verbose) as progress:
        result = verify(engine, samples, progress=progress, **options)
    click.echo(serial.dumps(result).rstrip() if as_json else f"{engine}: {_summary(result)}")
    outcomes = []
    for case in result.cases:
        faults = [f"{name}: {found.fault}" for name, found in case.outputs.items() if found.fault]
        outcomes.append(
            Outcome(case.source, "differs" if faults else "matches", not faults, faults)
        )
    report(outcomes)
    failed = [case for case in result.cases if not case.passed]
    if failed:
        faults = result.faults()
        raise CheckError(
            f"{len(failed)} of {len(result.cases)} cases do not match",
            *faults[:_LISTED],
            *([f"and {len(faults) - _LISTED} more; --json lists all"] if faults[_LISTED:] else []),
            *(_mismatch(result) if options["bisect"] else ()),
            hint=_hint(result, options["bisect"], options["against"] is None),
        )


def _hint(result: Verification, bisected: bool, has_model: bool) -> str:
    if result.mismatch and result.mismatch.remedy:
        return f"use --specialization {result.mismatch.remedy}, or build with --verify"
    if not has_model:
        return "with --model, verify says whether this engine is the one at fault"
    remedies = "`build --verify` tries the known remedies"
    return remedies if bisected else f"--bisect finds the faulty node, and {remedies}"


def _mismatch(result: Verification) -> list[str]:
    if (found := result.mismatch) is None:
        return ["no tensor could be named: the fault goes when the engine is built again"]
    lines = [
        f"the first tensor to depart is {found.tensor}, from {found.node}: {found.difference.fault}"
    ]
    if found.fused:
        lines.append(f"TensorRT fuses that node with {', '.join(found.fused)}")
    if found.kernel:
        when = "until" if found.remedy == "none" else "only once"
        lines.append(f"its kernel, {found.kernel}, is right {when} it is specialised for the shape")
    if found.unchecked:
        lines.append(f"{found.unchecked} tensors before it hide the fault when they are watched")
    return lines


def _summary(result: Verification) -> str:
    from trtbuild.cli.summaries import count, table

    compared = [case for case in result.cases if case.compared]
    rows = [("output", "worst error", "lowest cosine")]
    for name in compared[0].outputs if compared else ():
        found = [case.outputs[name] for case in compared if name in case.outputs]
        cosines = [difference.cosine for difference in found if difference.cosine is not None]
        worst = max(difference.error for difference in found)
        rows.append((name, f"{worst:.2e}", f"{min(cosines):.6f}" if cosines else "-"))
    passed = sum(case.passed for case in result.cases)
    heading = f"{passed} of {count(len(result.cases), 'case')} within {result.tolerance:g}"
    if unreferenced := len(result.cases) - len(compared):
        heading += f"; {count(unreferenced, 'corner')} only checked to be finite"
    return "\n".join([heading, table(rows, "  "), *_agreement(result)])


def _agreement(result: Verification) -> list[str]:
    from trtbuild.cli.summaries import table
    from trtbuild.verification.agreement import tabulated

    rows = tabulated(result.agreement or {})
    return ["On the samples", table(rows, "  ")] if rows else []
