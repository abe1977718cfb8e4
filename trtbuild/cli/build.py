from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common
from trtbuild.options.build import BuildOptions


@click.command("build", cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("model", type=common.PATH)
@common.output("A plan (.engine, .plan) or a bundle (.trtb).")
@common.verbose
@common.options_of(BuildOptions)
def command(model: Path, output: Path, verbose: bool, **options: Any) -> None:
    """Build an engine whose profile fits the collected shapes."""
    from trtbuild.api.build import build
    from trtbuild.cli.summaries import manifest_summary
    from trtbuild.cli.terminal import reporting

    with reporting(verbose) as progress:
        manifest = build(model, output, progress=progress, **options)
    click.echo(f"{output}: {manifest_summary(manifest)}")
