from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common


@click.command("sync")
@click.argument("names", nargs=-1)
@click.option("-c", "--config", type=common.PATH, default="trtbuild.toml", show_default=True)
@click.option("--check", is_flag=True, help="Build nothing; exit 1 if anything is stale.")
@click.option("--list", "as_list", is_flag=True, help="Print the engines and their keys as JSON.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Build N at once."
)
@click.option("--force", is_flag=True, help="Build even what is up to date or cached.")
@click.option("--cache", "folder", type=common.PATH, help="The cache's folder.")
@click.option("--no-cache", is_flag=True, help="Neither read nor fill the engine cache.")
@common.report_options
@common.verbose
def command(
    names: tuple[str, ...], config: Path, check: bool, as_list: bool, **options: Any
) -> None:
    """Build the engines in trtbuild.toml that are stale."""
    from trtbuild import serial
    from trtbuild.calibration.data import paths_of
    from trtbuild.cli.summaries import table
    from trtbuild.cli.terminal import reporting, say
    from trtbuild.project.cache import Cache
    from trtbuild.project.config import read_project
    from trtbuild.project.reports import Outcome
    from trtbuild.project.sync import sync

    project = read_project(config)
    files = [f for e in project.entries for f in (e.model, e.output, e.options.ranges)]
    data = [text for e in project.entries for text in paths_of(e.options.data or ())]
    report = common.reporter("sync", options, config, *files, data=data)
    cache = None if options["no_cache"] else Cache(options["folder"] or project.cache)
    check = check or as_list
    jobs = min(os.cpu_count() or 1, 4) if check else options["jobs"]
    with reporting(options["verbose"]):
        results = sync(project.select(names), cache, check=check, jobs=jobs, force=options["force"])
    failed = [result for result in results if result.status == "failed"]
    for result in failed:
        say(f"error: {result.name}: " + "\n".join(result.reasons))
    if as_list:
        listed = [
            {"name": r.name, "key": r.key, "output": r.output, "stale": r.status != "up to date"}
            for r in results
        ]
        click.echo(serial.dumps(listed), nl=False)
    elif options["as_json"]:
        click.echo(serial.dumps(results), nl=False)
    else:
        rows = [("engine", "result", "time", "why")]
        for r in results:
            first, *rest = (r.reasons[:1] if r in failed else r.reasons) or [""]
            rows += [
                (r.name, r.status, f"{r.seconds:.1f} s", first),
                *(("", "", "", why) for why in rest),
            ]
        click.echo(table(rows))
    report([Outcome(r.name, r.status, not r.exit_status, r.reasons, r.seconds) for r in results])
    click.get_current_context().exit(
        max((r.exit_status for r in (failed if as_list else results)), default=0)
    )
