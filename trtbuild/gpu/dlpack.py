"""DLPack's capsules for memory on a GPU. NumPy makes them, and so frees them."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

from trtbuild.shapes.ranges import Shape

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
"""Kinds of device."""
_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
}
_CODES = {name: code for (code, _), name in _TYPES.items()}
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where each kind of capsule has its `DLTensor`."""
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Layout(NamedTuple):
    pointer: int
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape | None
    """In bytes."""


def _tensor(capsule: object) -> _Tensor:
    if (name := _name(capsule)) not in _OFFSETS:
        raise BufferError("it gave no DLPack capsule, or one that has been used")
    return _Tensor.from_address(unwrap(capsule, name) + _OFFSETS[name])


def read(capsule: object) -> Layout:
    """Return where a capsule's elements are. They stay there for as long as it is kept."""
    tensor = _tensor(capsule)
    if tensor.lanes != 1 or (name := _TYPES.get((tensor.code, tensor.bits))) is None:
        raise BufferError(f"no engine takes type code {tensor.code} with {tensor.bits} bits")
    dtype, rank = np.dtype(name), tensor.ndim
    strides = tuple(n * dtype.itemsize for n in tensor.strides[:rank]) if tensor.strides else None
    return Layout(tensor.data + tensor.byte_offset, tuple(tensor.shape[:rank]), dtype, strides)


def capsule(layout: Layout, device: int, owner: object, version: tuple[int, int] | None) -> Any:
    """Return a capsule that keeps `owner` alive, in a form that a reader of `version` knows."""
    if layout.dtype.name not in _CODES:
        raise BufferError(f"DLPack has no type for {layout.dtype}")
    interface = {
        "version": 3,
        "data": (layout.pointer, False),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"<u{layout.dtype.itemsize}",
    }
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))  # Not read.
    try:
        made = stand_in.__dlpack__(max_version=version)
    except TypeError:  # NumPy 2.0 has only the older form, which every reader takes.
        made = stand_in.__dlpack__()
    tensor = _tensor(made)
    tensor.device_type, tensor.device_id, tensor.code = CUDA, device, _CODES[layout.dtype.name]
    return made
