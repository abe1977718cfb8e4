"""Between TensorRT's names for element types and NumPy's. Light enough for the builder process."""

from __future__ import annotations

from typing import Any

_NUMPY = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_TENSORRT = {name: member for member, name in _NUMPY.items()}


def numpy_name(kind: Any) -> str:
    """Return NumPy's name for a member of TensorRT's `DataType`."""
    member: str = kind.name
    return _NUMPY.get(member, member.lower())


def tensorrt_name(dtype: str) -> str:
    return _TENSORRT.get(dtype, dtype.upper())
