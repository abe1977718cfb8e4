"""TensorRT-RTX compiles kernels at load and for each new shape. This keeps them on disk."""

from __future__ import annotations

import logging
from typing import Any

from trtbuild.files import cache_folder, read_sealed, write_sealed

log = logging.getLogger(__name__)


class KernelCache:
    def __init__(self, config: Any, key: str) -> None:
        self._path = cache_folder("runtime", key)
        self._cache = config.create_runtime_cache()
        stored = read_sealed(self._path)
        if stored and not self._cache.deserialize(stored):
            log.warning("%s is out of date, so kernels are compiled again", self._path)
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
