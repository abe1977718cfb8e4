"""TensorRT-RTX compiles kernels at load and for each new shape. This keeps them on disk."""

from __future__ import annotations

import hashlib
import logging
from typing import Any

from trtbuild.errors import TrtbuildError
from trtbuild.files import cache_folder, write_bytes

log = logging.getLogger(__name__)

_DIGEST = hashlib.sha256().digest_size


class KernelCache:
    """The file is the cache's SHA-256 and then the cache, so TensorRT never sees a damaged one."""

    def __init__(self, config: Any, key: str) -> None:
        self._path = cache_folder("runtime", key)
        self._cache = config.create_runtime_cache()
        self._stored = b""
        try:
            data = self._path.read_bytes()
        except OSError:
            data = b""  # Not made yet. If the folder is unusable, saving will say so.
        digest, body = data[:_DIGEST], data[_DIGEST:]
        if hashlib.sha256(body).digest() == digest and self._cache.deserialize(body):
            self._stored = digest
        elif data:
            log.warning("%s is damaged or out of date, so kernels are compiled again", self._path)
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        body = bytes(memoryview(self._cache.serialize()))
        digest = hashlib.sha256(body).digest()
        if digest == self._stored:
            return
        try:
            write_bytes(self._path, digest + body)
            self._stored = digest
        except TrtbuildError as error:
            log.warning("compiled kernels are not kept: %s; set TRTBUILD_CACHE", error.message)
