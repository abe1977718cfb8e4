"""Note the calls to one ONNX Runtime session, and never let that harm the program."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .ledger import Ledger, SampleError
from .models import Source, register

_SHAPE_TENSOR = 64
"""TensorRT's limit on the elements of a shape tensor."""
_noting = threading.local()


class Settings(NamedTuple):
    folder: str
    samples: int
    size: int
    """The most bytes that one model's samples may take."""
    find_shape_inputs: Callable[[str], Sequence[str]]
    warn: Callable[[str], object]


class Unread(NamedTuple):
    """An input that was bound by its address."""

    shape: tuple[int, ...]


class Tap:
    def __init__(self, settings: Settings, source: Source, inputs: Sequence[Any]) -> None:
        """Take a model's path or bytes, and its session's `get_inputs()`."""
        self._warn, self._names = settings.warn, [each.name for each in inputs]
        self._label = "a model from bytes" if isinstance(source, bytes) else os.fspath(source)
        self._ledger: Ledger | None = None
        self._said: set[str] = set()
        self.folder: str | None = None
        try:
            if others := [each.name for each in inputs if not each.type.startswith("tensor(")]:
                raise ValueError(f"its input {others[0]} is not a tensor")
            # Finding them takes a second, and most models have no input that could be one.
            find = settings.find_shape_inputs if any(map(_fits_a_shape, inputs)) else lambda _: []
            self.folder, self._shape_inputs = register(settings.folder, source, find)
            self._ledger = Ledger(self.folder, settings.samples, settings.size)
        except Exception as error:
            self._say("is not recorded", error)

    def _say(self, what: str, why: object) -> None:
        if what not in self._said:
            self._said.add(what)
            self._warn(f"{self._label} {what}: {why}")

    def note(self, feed: Mapping[str, Any]) -> None:
        """Note a call that succeeded."""
        ledger = self._ledger
        if ledger is None or getattr(_noting, "now", False):  # As from a signal's handler.
            return
        try:
            _noting.now = True
            self._note(ledger, feed)
        except SampleError as error:
            self._say("has calls of which only the shapes are kept", error)
        except Exception as error:
            self._ledger = None
            self._say("is no longer recorded", error)
        finally:
            _noting.now = False

    def _note(self, ledger: Ledger, feed: Mapping[str, Any]) -> None:
        if len(feed) > len(self._names):
            weights = ", ".join(name for name in feed if name not in self._names)
            self._say("is fed weights, which an engine will hold fixed", weights)
        key = tuple(
            (
                name,
                _shape(feed[name]),
                _contents(feed[name]) if name in self._shape_inputs else None,
            )
            for name in self._names
        )
        ledger.add(key, lambda: {name: _array(feed[name]) for name in self._names})


def _fits_a_shape(declared: Any) -> bool:
    is_fixed = all(isinstance(dim, int) for dim in declared.shape)
    is_integer = declared.type in ("tensor(int32)", "tensor(int64)")
    return is_integer and is_fixed and math.prod(declared.shape) <= _SHAPE_TENSOR


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    shape = np.shape(value)
    return tuple(map(int, shape() if callable(shape) else shape))  # An OrtValue's is a method.


def _contents(value: Any) -> tuple[int, ...]:
    return tuple(map(int, _array(value).ravel()))


def _array(value: Any) -> Any:
    if isinstance(value, Unread):
        raise ValueError("an input is bound by its address")
    return value.numpy() if hasattr(value, "numpy") else np.asarray(value)
