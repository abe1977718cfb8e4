"""Read an engine while CUDA starts, as each takes a good part of a second."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import read_engine
from trtbuild.errors import TrtbuildError
from trtbuild.gpu.devices import find_gpu
from trtbuild.gpu.driver import Context


def read_while_starting(path: Path, device: int | None) -> tuple[Manifest, list[bytes]]:
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(_read, path)
        with contextlib.suppress(
            TrtbuildError
        ):  # The session says so, once the file is known good.
            if path.is_file() and find_gpu(device or 0):
                Context(device)
        return reading.result()


def _read(path: Path) -> tuple[Manifest, list[bytes]]:
    manifest, files = read_engine(path)
    if manifest.kernels:
        from trtbuild.plugins import catalogue

        catalogue.operators()
    return manifest, files
