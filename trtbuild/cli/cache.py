from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trtbuild.cli import common
from trtbuild.errors import InputError

if TYPE_CHECKING:
    from trtbuild.project.cache import Cache

_folder = click.option(
    "--cache", "folder", type=common.PATH, help="By default, the one that `sync` uses here."
)


def _cache(folder: Path | None) -> Cache:
    from trtbuild.project.cache import Cache
    from trtbuild.project.config import read_project

    config = Path("trtbuild.toml")
    return Cache(folder or (read_project(config).cache if config.exists() else None))


@click.group("cache")
def command() -> None:
    """See and prune the cache of engines and kernels."""


@command.command()
@_folder
@common.as_json
def info(folder: Path | None, as_json: bool) -> None:
    """Say where the cache is, and what it holds."""
    from trtbuild import serial
    from trtbuild.cli.summaries import count, mebibytes, table

    cache = _cache(folder)
    usage = cache.usage()
    rows = [(kind, count(own.files, "file"), mebibytes(own.bytes)) for kind, own in usage.items()]
    record = {"folder": str(cache.folder), **usage}
    click.echo(serial.dumps(record).rstrip() if as_json else f"{cache.folder}\n{table(rows, '  ')}")


@command.command()
@_folder
@click.option("--max-size", type=common.Size(), help="Keep at most this, such as 10GiB.")
@click.option(
    "--max-age", type=click.FloatRange(0), metavar="DAYS", help="Remove what is unused for longer."
)
@click.option("--all", "everything", is_flag=True, help="Remove everything.")
def prune(
    folder: Path | None, max_size: int | None, max_age: float | None, everything: bool
) -> None:
    """Remove what was used least lately. By default, what is unused for 30 days."""
    from trtbuild.cli.summaries import count, mebibytes
    from trtbuild.cli.terminal import reporting

    if everything and (max_size, max_age) != (None, None):
        raise InputError("--all leaves nothing to limit", hint="give it alone")
    days = 30 if max_age is None and max_size is None else max_age
    with reporting():
        removed = _cache(folder).prune(
            0 if everything else max_size, None if days is None else days * 86400
        )
    click.echo(f"removed {count(removed.files, 'file')}, {mebibytes(removed.bytes)}")
