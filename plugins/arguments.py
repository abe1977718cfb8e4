"""A kernel's arguments, as data."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from trtbuild.errors import InputError
from trtbuild.plugins.traced import Traced
from trtbuild.shapes.ranges import Shape

DType = np.dtype[Any]
_UNITS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32}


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
    kind: Literal["pointer", "int32", "float32", "bytes", "struct", "tensor map", "alarm"]
    value: Any
    """A number, bytes with their alignment, a struct's members, a `TensorMap`, or a message."""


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


def struct(*members: Any) -> Any:
    """Return a C struct with those members: a ctypes one, unless some of them are traced."""
    made = Argument("struct", tuple(map(argument, members)))
    is_traced = any(kind == "struct" or isinstance(value, Traced) for kind, value in made.value)
    return made if is_traced else packed(made)


def array(members: Iterable[Any], length: int, blank: Any = None) -> Any:
    """Return a C array, filled up to `length` with `blank`."""
    return struct(*[*members, *[blank] * length][:length])


def packed(given: Argument) -> Any:
    """Return a ctypes object for an argument with no expressions, other than a tensor map."""
    match given:
        case "int32", number if not -(2**31) <= number < 2**31:
            raise InputError(f"a size of {number:,} is too large for a kernel", hint="use less")
        case "int32", number:
            return ctypes.c_int(number)
        case "float32", number:
            return ctypes.c_float(number)
        case "pointer", address:
            return ctypes.c_void_p(address)
        case "bytes", (data, alignment):
            unit = _UNITS.get(alignment, ctypes.c_uint64)
            return (unit * (len(data) // ctypes.sizeof(unit))).from_buffer_copy(data)
    values = [*map(packed, given.value)]
    return _struct_type(*map(type, values))(*values)


@functools.cache
def _struct_type(*kinds: Any) -> Any:
    fields = [(f"member{number}", kind) for number, kind in enumerate(kinds)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})
