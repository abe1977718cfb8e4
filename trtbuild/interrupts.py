"""Ctrl-C and SIGTERM alike raise KeyboardInterrupt, once the command has asked for that."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_arrived, _held = threading.Event(), threading.Event()


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handle(number: int, frame: object) -> None:
    _arrived.set()
    if not _held.is_set():
        raise KeyboardInterrupt


def check() -> None:
    """Raise an interruption again, which code that catches everything may have swallowed."""
    if _arrived.is_set():
        raise KeyboardInterrupt


@contextmanager
def handled() -> Iterator[None]:
    """End in KeyboardInterrupt after an interruption, whatever the body makes of it."""
    numbers = (signal.SIGINT, signal.SIGTERM) if _is_main() else ()
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, _handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if _arrived.is_set():
            _arrived.clear()
            raise KeyboardInterrupt


@contextmanager
def held() -> Iterator[None]:
    """Put an interruption off until a short step is whole."""
    if not _is_main() or _held.is_set():
        yield
        return
    was_interrupted = _arrived.is_set()
    _held.set()
    try:
        yield
    finally:
        _held.clear()
    if not was_interrupted:
        check()
