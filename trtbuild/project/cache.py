"""Engines by key, each in one file in the bundle's format, so that it is written in one step."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import is_whole, read_engine, write_engine
from trtbuild.errors import TrtbuildError
from trtbuild.files import cache_folder, locked
from trtbuild.ownership import is_cached

log = logging.getLogger(__name__)

KINDS = ("engines", "timing", "kernels", "tiles", "runtime")
ABANDONED_SECONDS = 3600
"""A staged file that is this old was left by a process that was killed."""


@dataclass(frozen=True)
class Usage:
    files: int
    bytes: int


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_folder()

    def _path(self, key: str) -> Path:
        return self.folder / "engines" / f"{key}.trtb"

    @contextlib.contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Lock a key, so that others who want that engine wait, and then find it here."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(
                TrtbuildError
            ):  # Storing will say that the folder is unusable.
                stack.enter_context(locked(self._path(key)))
            yield

    def get(self, key: str) -> tuple[Manifest, list[bytes]] | None:
        if not os.path.isfile(path := self._path(key)):
            return None
        try:
            found = read_engine(path)
        except TrtbuildError as error:
            log.warning("the cached engine is not used: %s", error.message)
            return None
        if not is_whole(*found):  # Reading it has said which file is damaged.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # So that pruning takes those that were used least lately.
        return found

    def put(self, key: str, manifest: Manifest, contents: Sequence[bytes]) -> None:
        try:
            write_engine(self._path(key), manifest, contents)
        except TrtbuildError as error:
            log.warning("the engine is not cached: %s", error.message)

    def _files(self, kind: str, *, ours: bool = True) -> Iterator[tuple[Path, os.stat_result]]:
        for path in (self.folder / kind).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix != ".lock" and path.is_file() and is_cached(path) == ours:
                    yield path, path.stat()

    def usage(self) -> dict[str, Usage]:
        sizes = {kind: [stat.st_size for _, stat in self._files(kind)] for kind in KINDS}
        return {kind: Usage(len(own), sum(own)) for kind, own in sizes.items()}

    def prune(self, max_size: int | None = None, max_age: float | None = None) -> Usage:
        """Remove what was used least lately, and return how much that was."""
        files = sorted(
            (f for kind in KINDS for f in self._files(kind)), key=lambda f: f[1].st_mtime
        )
        if others := [path for kind in KINDS for path, _ in self._files(kind, ours=False)]:
            log.warning("left %d that trtbuild did not write, such as %s", len(others), others[0])
        left, removed = sum(stat.st_size for _, stat in files), []
        for path, stat in files:
            age = time.time() - stat.st_mtime
            is_spare = (max_size is not None and left > max_size) or (
                max_age is not None and age > max_age
            )
            if age > ABANDONED_SECONDS if path.suffix == ".part" else is_spare:
                path.unlink(missing_ok=True)
                left -= stat.st_size
                removed.append(stat.st_size)
        return Usage(len(removed), sum(removed))
