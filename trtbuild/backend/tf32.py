"""TensorRT-RTX ignores the builder's TF32 flag, and obeys only NVIDIA_TF32_OVERRIDE.

The variable must have the same value when a plan is built and when a context is made for it, and
the first plan that a process runs settles whether all later ones use TF32.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager

log = logging.getLogger(__name__)

VARIABLE = "NVIDIA_TF32_OVERRIDE"
_lock = threading.Lock()
_first: bool | None = None


def write(environment: MutableMapping[str, str], tf32: bool) -> None:
    if tf32:
        environment.pop(VARIABLE, None)
    else:
        environment[VARIABLE] = "0"


def announce(tf32: bool) -> None:
    """Note the TF32 setting of a plan that is being loaded."""
    global _first
    with _lock:
        if _first is None:
            _first = tf32
            if not tf32:
                write(os.environ, tf32)
    if _first and not tf32:
        log.warning(
            "this engine was built with --no-tf32, but will use TF32: in one process, "
            "TensorRT-RTX follows the first engine loaded, so load this one first"
        )


def in_force() -> str:
    return "tf32" if _first else "exact"


@contextmanager
def matching(tf32: bool) -> Iterator[None]:
    """Set TF32 in the environment to match a plan, while its context is made."""
    with _lock:
        before = os.environ.get(VARIABLE)
        write(os.environ, tf32)
        try:
            yield
        finally:
            os.environ.pop(VARIABLE, None)
            os.environ.update({} if before is None else {VARIABLE: before})
