from __future__ import annotations

import textwrap

import click

from trtbuild.cli import common
from trtbuild.errors import MachineError


@click.command("doctor")
@click.option("--require-gpu", is_flag=True, help="Exit 3 unless engines can also run here.")
@common.as_json
def command(require_gpu: bool, as_json: bool) -> None:
    """Say which back end and GPU work together, and what to install."""
    from trtbuild import serial
    from trtbuild.api.doctor import diagnose
    from trtbuild.cli.summaries import table

    diagnosis = diagnose()
    if as_json:
        click.echo(serial.dumps(diagnosis), nl=False)
    else:
        gpus = [(f"GPU {gpu.index}", str(gpu)) for gpu in diagnosis.gpus]
        click.echo(table([*diagnosis.versions.items(), *gpus]) + "\n")
        for finding in diagnosis.findings:
            mark = click.style("yes", fg="green") if finding.ok else click.style("no ", fg="yellow")
            click.echo(f"{mark} {textwrap.indent(finding.text, '    ').lstrip()}")
    if not (diagnosis.can_run if require_gpu else diagnosis.can_build):
        click.get_current_context().exit(MachineError.exit_status)
