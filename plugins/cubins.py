"""Get many programs' code at once: from a bundle that stores it, or by compiling side by side."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtbuild.plugins.compiler import Program, cubin, is_cached, sources_digest
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)

SUFFIX = ".cubin.z"
_LARGEST = 256 << 20
_offered: dict[str, bytes] = {}


@functools.cache
def name_of(program: Program, architecture: int) -> str:
    """Return its name in a bundle, which changes with its sources but not with NVRTC."""
    source = Path(program.source)
    digest = hashlib.sha256(repr((program, sources_digest(str(source.parent)))).encode())
    return f"{source.stem}-{digest.hexdigest()[:32]}-sm{architecture}{SUFFIX}"


def offer(entries: Mapping[str, bytes]) -> None:
    """Keep a bundle's cubins for the life of this process, and never in the cache on disk."""
    _offered.update({name: data for name, data in entries.items() if name.endswith(SUFFIX)})


def withdraw(program: Program, architecture: int, why: object) -> None:
    log.warning("the bundle's code for %s is not used, so it is compiled: %s", program.source, why)
    _offered.pop(name_of(program, architecture), None)


def stored(program: Program, architecture: int) -> bytes:
    """Return the cubin that a bundle has offered, or nothing."""
    if packed := _offered.get(name_of(program, architecture)):
        try:
            code = (reader := zlib.decompressobj()).decompress(packed, _LARGEST)
        except zlib.error:
            code = b""
        if code and reader.eof:
            return code
        withdraw(program, architecture, "it is damaged")
    return b""


def entry(program: Program, architecture: int) -> tuple[str, bytes]:
    """Return its name and its bytes for a bundle."""
    name = name_of(program, architecture)
    return name, _offered.get(name) or zlib.compress(cubin(program, architecture))


def is_at_hand(program: Program, architecture: int) -> bool:
    """Return whether it can be loaded without compiling."""
    return name_of(program, architecture) in _offered or is_cached(program, architecture)


def compile_all(jobs: Iterable[tuple[Program, int]], progress: Progress = silent) -> None:
    """Compile each program for its architecture, unless it is at hand."""
    missing = [job for job in dict.fromkeys(jobs) if not is_at_hand(*job)]
    if not missing:
        return
    missing.sort(key=lambda job: not job[0].headers)  # CUTLASS takes longest.
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC lets go of the interpreter.
        for done, _ in enumerate(pool.map(lambda job: cubin(*job), missing), 1):
            progress("Compiling kernels", done, len(missing))
