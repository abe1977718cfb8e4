"""An engine's files: a plan with its manifest beside it, or a bundle."""

from __future__ import annotations

import hashlib
import logging
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from trtbuild import ownership
from trtbuild.artifact import bundle
from trtbuild.artifact.manifest import Compiled, Manifest
from trtbuild.artifact.segments import Segment
from trtbuild.errors import InputError
from trtbuild.files import os_error, read_text, replacing, sidecar, steady

log = logging.getLogger(__name__)

_READERS = 4
ENGINE_SUFFIXES = (".engine", ".plan", ".trt", bundle.SUFFIX)


def read_manifest(engine: Path) -> Manifest:
    if not engine.is_file():
        raise InputError(f"no such engine: {engine}", hint="make it with `trtbuild build`")
    if bundle.is_bundle(engine):
        with bundle.opened(engine) as archive:
            return Manifest.from_json(bundle.read_member(archive, bundle.MANIFEST), str(engine))
    beside = sidecar(engine)
    if not beside.is_file():
        raise InputError(
            f"{engine} has no manifest beside it",
            hint=f"copy {beside.name} along with the engine, or build the engine again",
        )
    return Manifest.from_json(read_text(beside), str(beside))


def write_engine(engine: Path, manifest: Manifest, contents: Sequence[bytes]) -> None:
    if bundle.is_bundle(engine):
        with replacing(engine) as (staged,), staged.open("wb") as file:
            pack(file, manifest, contents)
        return
    ownership.check_sidecar(engine)
    with replacing(engine, sidecar(engine)) as staged_files:
        staged_files[0].write_bytes(contents[0])
        staged_files[1].write_bytes(manifest.to_json().encode())


def pack(
    file: IO[bytes], manifest: Manifest, contents: Sequence[bytes], text: str | None = None
) -> None:
    """Write a bundle. `text` is the manifest as it was stored, if it is to stay so."""
    kinds, count = [segment.kind for segment in manifest.segments], len(manifest.segments)
    names = [entry.name for entry in manifest.compiled or ()]
    segments = [*zip(kinds, contents[:count], strict=True)]
    compiled = [*zip(names, contents[count:], strict=True)]
    bundle.write_bundle(file, text or manifest.to_json(), segments, compiled)


def read_engine(engine: Path) -> tuple[Manifest, list[bytes]]:
    with steady(engine):
        manifest = read_manifest(engine)
        return manifest, read_segments(engine, manifest)


def read_segments(engine: Path, manifest: Manifest) -> list[bytes]:
    """Return each segment's file and then each compiled one, checked against its digest."""
    if not bundle.is_bundle(engine):
        return [read_plan(engine, manifest.segments[0])]
    names = [bundle.member(n, segment.kind) for n, segment in enumerate(manifest.segments)]
    digests = [segment.digest for segment in manifest.segments]
    with bundle.opened(engine) as archive, ThreadPoolExecutor(_READERS) as pool:
        # All are opened first: early Python 3.12 and 3.13 lose their place if a member of over
        # 2 GiB is opened while another is read.
        members = [bundle.open_member(archive, name) for name in names]
        files = [*pool.map(bundle.read_checked, members, digests)]  # Hashing frees the interpreter.
        return files + [_read_compiled(engine, archive, each) for each in manifest.compiled or ()]


def _read_compiled(engine: Path, archive: zipfile.ZipFile, entry: Compiled) -> bytes:
    try:
        return bundle.read_member(archive, bundle.compiled_member(entry.name), entry.digest)
    except (KeyError, *bundle.FAULTS):
        log.warning("%r in %s is damaged, so it is compiled again if needed", entry.name, engine)
        return b""


def compiled_in(manifest: Manifest, contents: Sequence[bytes]) -> dict[str, bytes]:
    """Return the cubins and runtime caches that are whole, by name."""
    pairs = zip(manifest.compiled or (), contents[len(manifest.segments) :], strict=False)
    return {entry.name: data for entry, data in pairs if data}


def is_whole(manifest: Manifest, contents: Sequence[bytes]) -> bool:
    """Return whether reading left out none of the cubins and runtime caches."""
    return all(contents[len(manifest.segments) :])


def read_plan(engine: Path, segment: Segment) -> bytes:
    try:
        plan = engine.read_bytes()
    except OSError as error:
        raise os_error(f"read {engine}", error) from error
    if hashlib.sha256(plan).hexdigest() != segment.digest:
        raise InputError(
            f"{engine} is not the engine that its manifest describes",
            "it is truncated or altered, or the two files come from different builds",
            hint="copy both files again, or build the engine again",
        )
    return plan


def copy_engine(source: Path, output: Path, manifest: Manifest) -> None:
    """Check `source` against `manifest`, and write it to `output` with that manifest."""
    write_engine(output, manifest, read_segments(source, manifest))
