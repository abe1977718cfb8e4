"""The .trtb file: an uncompressed zip of a manifest, a file for each segment, and compiled code.

Members are read into memory by names that are made here. Nothing is unpacked, or unpickled.
"""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trtbuild.errors import InputError
from trtbuild.files import os_error

SUFFIX = ".trtb"
MANIFEST = "manifest.json"
FAULTS = zipfile.BadZipFile, EOFError, OSError, ValueError, RuntimeError, OverflowError
_EXTENSIONS = {"tensorrt": "plan", "kernel": "npz", "host": "onnx", "branch": "npz", "loop": "npz"}


def is_bundle(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def member(number: int, kind: str) -> str:
    return f"segments/{number}.{_EXTENSIONS[kind]}"


def compiled_member(name: str) -> str:
    return f"compiled/{name}"


def write_bundle(
    file: IO[bytes],
    manifest: str,
    files: Sequence[tuple[str, bytes]],
    compiled: Sequence[tuple[str, bytes]] = (),
) -> None:
    """Write a bundle from its manifest, each segment's kind and contents, and what is compiled."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
        for number, (kind, data) in enumerate(files):
            archive.writestr(zipfile.ZipInfo(member(number, kind)), data)
        for name, data in compiled:
            archive.writestr(zipfile.ZipInfo(compiled_member(name)), data)


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged", why, hint="copy the bundle again, or build it again")


@contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            yield archive
    except KeyError as error:
        raise damaged(path, error.args[0]) from error
    except FAULTS as error:
        raise damaged(path, f"it is not a whole bundle: {error}") from error


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")  # It could then be of any size.
    return archive.open(name)


def read_member(archive: zipfile.ZipFile, name: str, digest: str | None = None) -> bytes:
    return read_checked(open_member(archive, name), digest)


def read_checked(file: IO[bytes], digest: str | None) -> bytes:
    """Read a member whole, and close it."""
    with file:
        data = file.read()
    if digest not in (None, hashlib.sha256(data).hexdigest()):
        raise ValueError(f"{file.name} is not what the manifest describes")
    return data
