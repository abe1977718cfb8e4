"""Python values as a kernel's arguments."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from trtbuild.errors import InputError
from trtbuild.plugins.spec import Tensor


class Address(int):
    """An int that a kernel takes as a pointer."""


def argument(value: Any) -> Any:
    """Tensors, addresses and None are pointers. Numbers have 32 bits. ctypes objects pass as is."""
    if isinstance(value, Tensor | Address) or value is None:
        return ctypes.c_void_p(value.pointer if isinstance(value, Tensor) else value)
    if isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise InputError(f"a size of {value:,} is too large for a kernel", hint="use less")
        return ctypes.c_int(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


def struct(*members: Any) -> Any:
    """A C struct with those members, in that order."""
    values = [*map(argument, members)]
    return _struct_type(*map(type, values))(*values)


@functools.cache
def _struct_type(*kinds: Any) -> Any:
    fields = [(f"member{number}", kind) for number, kind in enumerate(kinds)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})
