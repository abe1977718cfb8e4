"""Reading text as people save it, and writing so that a failure loses nothing."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import mmap
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trtbuild import interrupts
from trtbuild.errors import InputError, MachineError, TrtbuildError

PathLike = str | os.PathLike[str]

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 256 << 20
_SEAL = hashlib.sha256().digest_size
_MACHINE_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOMEM, errno.EMFILE}


def os_error(action: str, error: OSError) -> TrtbuildError:
    """Blame the machine for a full disk and the like, and the path for everything else."""
    message = f"cannot {action}: {error.strerror or error}"
    if error.errno in _MACHINE_FAULTS:
        return MachineError(message, hint="free some space or memory, and try again")
    return InputError(message, hint="check the path and its permissions")


def read_text(path: Path) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark, and unify line endings."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise InputError(
                    f"{path} is larger than the {MAX_TEXT_BYTES >> 20} MiB allowed for a text file",
                    hint="check that this is the file that you meant",
                )
            data = file.read(MAX_TEXT_BYTES)
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text (line {line})",
            hint="check that this is the file that you meant, and save it as UTF-8",
        ) from error


def check_writable(path: Path) -> None:
    """Refuse a hopeless output path before the slow work that would fill it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder", hint="name the file to write")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"cannot write {path}: {folder} is not a writable folder", hint="choose another path"
        )


@contextmanager
def steady(path: Path, *, writing: bool = False) -> Iterator[None]:
    """Keep files that go together from being replaced meanwhile.

    Where a folder cannot be locked, a torn pair is still found by its digests.
    """
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            import fcntl

            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield a staging path beside each, and move them all into place once all are on disk."""
    staged_files = [
        path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.part") for path in paths
    ]
    try:
        for path in paths:
            check_writable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
        yield staged_files
        for staged in staged_files:
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
        with steady(paths[0], writing=True), interrupts.held():
            for staged, path in zip(staged_files, paths, strict=True):
                staged.replace(path)
    except OSError as error:
        raise os_error(f"write {paths[0]}", error) from error
    finally:
        for staged in staged_files:
            if staged.exists():
                staged.unlink()


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as (staged,):
        staged.write_bytes(data)


def _is_whole(sealed: bytes) -> bool:
    return hashlib.sha256(sealed[_SEAL:]).digest() == sealed[:_SEAL]


def is_sealed(path: Path) -> bool:
    with suppress(OSError):
        return _is_whole(path.read_bytes())
    return False


def read_sealed(path: Path) -> bytes:
    """Return what `write_sealed` stored, or nothing if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return b""  # If the folder is unusable, saving will say so.
    if not _is_whole(data):
        log.warning("%s is damaged, so it is made again", path)
        return b""
    return data[_SEAL:]


def write_sealed(path: Path, data: bytes) -> None:
    """Store something that can be made again, after its SHA-256. A failure is only a warning."""
    try:
        write_bytes(path, hashlib.sha256(data).digest() + data)
    except TrtbuildError as error:
        log.warning("compiled kernels are not kept: %s; set TRTBUILD_CACHE", error.message)


def sidecar(path: Path) -> Path:
    """Return the JSON file that goes with a range file or a plan."""
    return path.with_name(path.name + ".json")


def file_digest(path: Path) -> str:
    try:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                digest.update(block)
        return digest.hexdigest()
    except OSError as error:
        raise os_error(f"read {path}", error) from error


def joint_digest(digests: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes and threads from changing `path`, while this one lives."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    except OSError as error:
        raise os_error(f"lock {path}", error) from error
    with lock:
        yield


def cache_folder(*parts: str) -> Path:
    """Return a folder in the user's cache, which may not exist yet."""
    if root := os.environ.get("TRTBUILD_CACHE"):
        return Path(root, *parts)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trtbuild", *parts)


def mapped_bytes(path: Path) -> Any:
    """Return the bytes of a file that is not empty, without reading them into memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
