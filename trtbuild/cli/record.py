from __future__ import annotations

import contextlib
import shlex
from pathlib import Path

import click

from trtbuild.cli import common
from trtbuild.errors import InputError
from trtbuild.project.recording import RECORDED_BYTES, RECORDED_SAMPLES

_NOTHING = """\
warning: no ONNX Runtime session ran, or none could be recorded
hint: the program must call it from Python, and keep PYTHONPATH; -E, -I and -S ignore that"""


@click.command("record", context_settings={"allow_interspersed_args": False})
@common.output("The folder for trtbuild.toml, and for each model's ranges and samples.")
@click.option("--shapes-only", is_flag=True, help="Keep no data.")
@click.option(
    "--samples",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many to keep of each model.  [default: {RECORDED_SAMPLES}]",
)
@click.option(
    "--max-size",
    type=common.Size(),
    help=f"What each model's samples may take.  [default: {RECORDED_BYTES >> 20}MiB]",
)
@click.argument("program", nargs=-1, required=True, metavar="-- PROGRAM [ARGS]...")
def command(
    output: Path,
    shapes_only: bool,
    samples: int | None,
    max_size: int | None,
    program: tuple[str, ...],
) -> None:
    """Run a program, and note what it feeds to ONNX Runtime.

    The exit status is the program's. `trtbuild sync` in the folder then builds every model.
    """
    from trtbuild.cli.summaries import table
    from trtbuild.cli.terminal import reporting, say
    from trtbuild.project.recording.program import die_of
    from trtbuild.project.recording.record import Recording

    if shapes_only and (samples or max_size is not None):
        raise InputError(
            "--shapes-only keeps no samples", hint="leave --samples and --max-size out"
        )
    recording = Recording(output)
    most = 0 if shapes_only else samples or RECORDED_SAMPLES
    status = recording.run(program, most, RECORDED_BYTES if max_size is None else max_size)
    with reporting():
        seen = recording.finish()
    with contextlib.suppress(BrokenPipeError):
        if seen:
            rows = [(s.name, f"{s.calls:,}", f"{s.shapes:,}", s.samples) for s in seen]
            say(table([("model", "calls", "shapes", "samples"), *rows]))
            say(f"to build: {shlex.join(['trtbuild', 'sync', '-c', str(recording.config)])}")
        elif not recording.left_out:
            say(_NOTHING)
    if status < 0:
        die_of(-status)
    click.get_current_context().exit(status)
