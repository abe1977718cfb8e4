"""Which projects have built each model, so that a session can find its engine from anywhere."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path

from trtbuild.errors import TrtbuildError
from trtbuild.files import cache_folder, write_bytes

log = logging.getLogger(__name__)
_REMEMBERED = 8


def _path(model_digest: str) -> Path:
    return cache_folder("projects", model_digest)


def projects_of(model_digest: str) -> list[Path]:
    """Return the trtbuild.toml files, with the one that was synced last first."""
    with suppress(OSError):
        names = _path(model_digest).read_bytes().split(b"\0")
        return [Path(os.fsdecode(name)) for name in names if name]
    return []


def remember(model_digest: str, config: Path) -> None:
    known = projects_of(model_digest)
    latest = [*dict.fromkeys([config.absolute(), *filter(os.path.isfile, known)])][:_REMEMBERED]
    try:
        if latest != known:
            write_bytes(_path(model_digest), b"\0".join(map(os.fsencode, latest)))
    except TrtbuildError as error:
        log.debug("sessions must be told of %s: %s", config, error.message)
