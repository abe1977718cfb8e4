from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common


@click.command("run", epilog=common.DATA_HELP)
@click.argument("engine", type=common.PATH)
@common.data_argument()
@click.option(
    "-o",
    "--output",
    type=common.PATH,
    required=True,
    help="The folder for 000000.npz and so on, keyed by output name.",
)
@common.session_options
@common.verbose
def command(
    engine: Path, data: tuple[str, ...], output: Path, verbose: bool, **options: Any
) -> None:
    """Run an engine on samples, or an ONNX model on the CPU."""
    from trtbuild.cli.summaries import count
    from trtbuild.cli.terminal import reporting
    from trtbuild.pipeline.run import run_to_folder
    from trtbuild.runtime.session import load

    with reporting(verbose) as progress, load(engine, **options) as session:
        done = run_to_folder(session, data, output, progress)
    click.echo(f"{output}: {count(done, 'result')}")
