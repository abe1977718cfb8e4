"""Bring a project's engines up to date."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from trtbuild.artifact.storage import read_engine, write_engine
from trtbuild.errors import MachineError, TrtbuildError
from trtbuild.files import os_error, sidecar
from trtbuild.ownership import staged_for
from trtbuild.progress import Progress
from trtbuild.project.cache import ABANDONED_SECONDS, Cache
from trtbuild.project.config import Entry
from trtbuild.project.index import remember
from trtbuild.project.staleness import Assessment, Wanted, assess, changes

log = logging.getLogger(__name__)

Status = Literal["up to date", "stale", "built", "from cache", "failed"]


@dataclass(frozen=True)
class Result:
    name: str
    output: str
    status: Status
    reasons: list[str]
    key: str | None
    seconds: float
    exit_status: int


def sync(
    entries: Sequence[Entry],
    cache: Cache | None,
    *,
    check: bool = False,
    jobs: int = 1,
    force: bool = False,
) -> list[Result]:
    """Bring each engine up to date, going on past a failure. `check` writes nothing."""
    stop = threading.Event()

    def progress(phase: str, done: int, total: int | None) -> None:
        if stop.is_set():
            raise CancelledError

    def one(entry: Entry) -> Result:
        threading.current_thread().name = f"sync {entry.name}"
        start, key = time.monotonic(), None
        try:
            try:
                found = assess(entry, to_build=not check)
                key, reasons = found.wanted.key, found.changes or ["--force"] * force
                status: Status = "stale" if reasons else "up to date"
                if reasons and not check:
                    log.info("%s", "; ".join(reasons))
                    status = _update(entry, found, cache, force, progress)
                if entry.config and not check:
                    remember(found.wanted.parts["model"], entry.config)
            except OSError as error:
                raise os_error(f"use {error.filename or 'a file'}", error) from error
            except MemoryError as error:
                raise MachineError("out of memory", hint="use fewer --jobs") from error
            code = int(status == "stale")
        except TrtbuildError as error:
            status, reasons, code = "failed", str(error).splitlines(), error.exit_status
        return Result(
            entry.name,
            str(entry.output),
            status,
            reasons,
            key,
            round(time.monotonic() - start, 2),
            code,
        )

    with ThreadPoolExecutor(jobs) as pool:
        try:
            return list(pool.map(one, entries))
        finally:
            stop.set()


def _update(
    entry: Entry, found: Assessment, cache: Cache | None, force: bool, progress: Progress
) -> Status:
    from trtbuild.api.build import build, check_files, sources

    options, wanted = entry.options, found.wanted
    check_files(entry.model, entry.output, options)
    _sweep(entry.output)
    with cache.claim(wanted.key) if cache else contextlib.nullcontext():
        kept = (
            cache.get(wanted.key)
            if cache and not (force or options.save_onnx or options.dump_passes)
            else None
        )
        if kept and not changes(kept[0], wanted, entry):
            manifest = replace(kept[0], sources=sources(entry.model, entry.output, options))
            write_engine(entry.output, manifest, kept[1])
            return "from cache"
        if cache and not wanted.backend.is_rtx and not options.timing_cache:
            name = "-".join(
                [wanted.backend.version, *wanted.targets, options.hardware_compatibility or "own"]
            )
            options = replace(options, timing_cache=str(cache.folder / "timing" / name))
        build(entry.model, entry.output, options, progress=progress)
        if cache:  # Under the key of what was built, in case a file changed meanwhile.
            manifest, contents = read_engine(entry.output)
            cache.put(Wanted.of(manifest).key, manifest, contents)
    return "built"


def _sweep(output: Path) -> None:
    for staged in output.parent.glob(".*.part"):
        with contextlib.suppress(OSError):
            is_own = staged_for(staged) in (output.name[:48], sidecar(output).name[:48])
            if is_own and time.time() - staged.stat().st_mtime > ABANDONED_SECONDS:
                staged.unlink()
