from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common
from trtbuild.limits import MAX_GROWTH


@click.command("run", cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("engine", type=common.PATH)
@common.data_argument()
@common.output("The folder for 000000.npz and so on, keyed by output name.")
@click.option(
    "--rebuild", is_flag=True, help="Grow the engine when a sample is outside its profiles."
)
@click.option(
    "--max-growth",
    type=click.FloatRange(1),
    default=MAX_GROWTH,
    show_default=True,
    help="How many times its first max shapes it may grow to.",
)
@click.option("--record", type=common.PATH, help="Add the samples' shapes to this range file.")
@common.image_options
@common.session_options
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], output: Path, verbose: bool, **options: Any
) -> None:
    """Run an engine on samples, or an ONNX model on the CPU."""
    from trtbuild import ownership
    from trtbuild.api.inputs import files_read
    from trtbuild.api.load import load
    from trtbuild.api.run import check_folder, run_to_folder
    from trtbuild.cli.summaries import count
    from trtbuild.cli.terminal import reporting

    samples = common.samples(data, options)
    check_folder(output, samples)
    ownership.check_outputs([(options["record"], ownership.RANGES)], files_read(data=[samples]))
    with reporting(verbose) as progress, load(engine, progress=progress, **options) as session:
        done = run_to_folder(session, samples, output, progress)
    click.echo(f"{output}: {count(done, 'result')}")
