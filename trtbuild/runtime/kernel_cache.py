"""TensorRT-RTX compiles kernels at load and for each new shape. This keeps them on disk."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from trtbuild.artifact.manifest import Manifest
from trtbuild.files import cache_folder, read_sealed, write_sealed

log = logging.getLogger(__name__)


PREFIX = "runtime-"
"""In a bundle, a cache's name is this and its name on disk, which starts with its plan's digest."""


def caches_on_disk(manifest: Manifest, target: str) -> dict[str, bytes]:
    """Return what is compiled for an engine's plans on such a GPU, by its name in a bundle."""
    plans = {segment.digest[:32] for segment in manifest.segments if segment.kind == "tensorrt"}
    patterns = (f"{digest}-{target}-{manifest.backend.version}-*" for digest in sorted(plans))
    paths = (path for each in patterns for path in sorted(cache_folder("runtime").glob(each)))
    return {PREFIX + path.name: data for path in paths if (data := read_sealed(path))}


class KernelCache:
    def __init__(self, config: Any, key: str, compiled: Mapping[str, bytes]) -> None:
        """Start from what is on disk, or else from what the bundle has `compiled`."""
        self._path = cache_folder("runtime", key)
        self._cache = config.create_runtime_cache()
        on_disk = read_sealed(self._path)
        stored = on_disk or compiled.get(PREFIX + key, b"")
        if stored and not self._cache.deserialize(stored):
            source = self._path if on_disk else "the bundle's runtime cache"
            log.warning("%s is out of date, so kernels are compiled again", source)
        self._stored = hash(stored)
        config.set_runtime_cache(self._cache)

    def reload(self) -> None:
        """Keep the kernels, and drop what compiling them left."""
        body = bytes(memoryview(self._cache.serialize()))
        self._cache.reset()
        if not self._cache.deserialize(body):
            log.warning("TensorRT does not take its kernels back, so they are compiled again")

    def save(self) -> None:
        body = bytes(memoryview(self._cache.serialize()))
        if hash(body) != self._stored:
            write_sealed(self._path, body)
            self._stored = hash(body)
