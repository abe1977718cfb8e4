"""Find the engines that `sync` built for a model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trtbuild.artifact.storage import read_manifest
from trtbuild.errors import TrtbuildError
from trtbuild.files import PathLike, joint_digest
from trtbuild.model.outline import outline
from trtbuild.project.config import NAME, Entry, read_project
from trtbuild.project.index import projects_of
from trtbuild.project.staleness import assess

VARIABLE = "TRTBUILD_CONFIG"


def digest_of_model(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    return joint_digest(list(outline(source)[0].values()))


def named_entries(config: PathLike | None) -> list[Entry] | None:
    """Return the entries of the project that the caller or the environment names, if any."""
    config = config or os.environ.get(VARIABLE)
    if not config:
        return None
    return read_project(Path(config, NAME) if os.path.isdir(config) else Path(config)).entries


def nearby_entries(source: Path | bytes, digest: str, notes: list[str]) -> Iterator[Entry]:
    """Yield those of the working folder, the model's folder, and the projects that built it."""
    beside = [source.with_name(NAME)] if isinstance(source, Path) else []
    for config in dict.fromkeys(p.absolute() for p in (Path(NAME), *beside, *projects_of(digest))):
        try:
            yield from read_project(config).entries if config.is_file() else ()
        except TrtbuildError as error:
            notes.append(error.message)


def is_for(entry: Entry, source: Path | bytes, digest: str) -> bool:
    """Return whether it builds that model, with the inputs and outputs left as they are."""
    options = entry.options
    if options.append_nms or options.outputs or options.io_precision or options.preprocess:
        return False
    with suppress(OSError):
        if isinstance(source, Path) and source.samefile(entry.model):
            return True
    with suppress(TrtbuildError):
        return read_manifest(entry.output).fingerprint.get("model") == digest
    return False


def why_not_fresh(entry: Entry) -> str | None:
    try:
        changes = assess(entry, to_build=False).changes
    except TrtbuildError as error:
        changes = [error.message]
    return f"{entry.output} is stale: {'; '.join(changes)}" if changes else None
