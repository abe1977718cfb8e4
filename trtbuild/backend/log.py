"""A TensorRT logger that keeps messages, so that a failure can be explained."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

_NOISE = ("has Int64 binding", "Thread context has not been set", "only at compile-time")


class Log:
    def __init__(self, trt: Any, emit: Callable[[int, str], None]) -> None:
        """Make a logger that gives `emit` all but errors, with a level from `logging`."""
        errors = self._errors = deque[str]()
        listings = self.listings = deque[str](maxlen=1)
        """The last list of a plan's layers that the builder logged."""
        severity = trt.ILogger.Severity

        def log(_: object, level: Any, message: str) -> None:
            if message.startswith("Layers:"):
                listings.append(message)
            if any(noise in message for noise in _NOISE):
                return
            if level in (severity.ERROR, severity.INTERNAL_ERROR):
                if len(errors) < 8:
                    errors.append(message.strip())
                emit(logging.DEBUG, message)
            elif level != severity.VERBOSE:
                emit(logging.WARNING if level == severity.WARNING else logging.DEBUG, message)

        self.logger = type("Logger", (trt.ILogger,), {"log": log})()

    def cause(self) -> str:
        """Return the first error since the last call. The ones after it mislead."""
        first = self._errors[0] if self._errors else "TensorRT gave no reason"
        self._errors.clear()
        return first
