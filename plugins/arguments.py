"""A kernel's arguments, as data."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from trtbuild.plugins.traced import Traced
from trtbuild.shapes.ranges import Shape

DType = np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Tensor:
    """A contiguous tensor, aligned to 16 bytes. `pointer` is 0 before there is memory."""

    shape: Shape
    dtype: DType
    pointer: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Address(int):
    """An int that a kernel takes as a pointer."""

    def __new__(cls, value: Any) -> Any:
        return value if isinstance(value, Traced) else super().__new__(cls, value)


class Argument(NamedTuple):
    kind: Literal["pointer", "int32", "float32", "bytes", "struct", "tensor map"]
    value: Any
    """A number, bytes with their alignment, a struct's members, or a `TensorMap`."""


class TensorMap(NamedTuple):
    """A TMA descriptor for 16-bit elements, whose tiles are swizzled. Axes go innermost first."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, and without the first axis."""
    tile: tuple[int, ...]
    steps: tuple[int, ...]
    corners: tuple[tuple[int, ...], ...] = ()
    """The bounding box of an im2col map."""


def argument(value: Any) -> Argument:
    """Return a tensor, address or None as a pointer, a number in 32 bits, and ctypes as bytes."""
    is_address = isinstance(value, Traced) and value.value is None
    if isinstance(value, Tensor | Address) or is_address or value is None:
        return Argument("pointer", 0 if value is None else getattr(value, "pointer", value))
    if isinstance(value, int | Traced | float):
        return Argument("float32" if isinstance(value, float) else "int32", value)
    if isinstance(value, Argument):
        return value
    return Argument("bytes", (bytes(value), ctypes.alignment(value)))


def struct(*members: Any) -> Argument:
    """Return a C struct with those members, in that order."""
    return Argument("struct", tuple(map(argument, members)))


def array(members: Iterable[Any], length: int, blank: Any = None) -> Argument:
    """Return a C array, filled up to `length` with `blank`."""
    return struct(*[*members, *[blank] * length][:length])
