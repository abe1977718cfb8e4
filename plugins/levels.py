"""The 8-bit types that a kernel can round its result to, in the order of levels.cuh."""

from __future__ import annotations

import functools

import ml_dtypes
import numpy as np

from trtbuild.plugins.arguments import DType
from trtbuild.shapes.feeds import Array

LEVELS: dict[str, DType] = {
    "int8": np.dtype(np.int8),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "uint8": np.dtype(np.uint8),
}


def number_of_levels(name: str) -> int:
    """Return its `Levels`, which for the empty name is `NO_LEVELS`."""
    return ["", *LEVELS].index(name)


def quantised(steps: Array, name: str) -> Array:
    """Return the nearest levels, with ties to even, and saturating."""
    dtype = LEVELS[name]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.clip(np.rint(steps), limits.min, limits.max).astype(dtype)
    # The upper half of a float32, and whether the lower is zero, decide. A cast is far slower.
    bits = np.asarray(steps, np.float32).view(np.uint32)
    upper = (bits >> 16).astype(np.uint16) | (bits.astype(np.uint16) != 0)
    return np.asarray(_e4m3_by_upper_half()[upper]).view(dtype)


def as_floats(levels: Array) -> Array:
    if levels.dtype.kind in "iu" or levels.dtype.itemsize > 1:
        return levels.astype(np.float32)
    table = np.arange(256, dtype=np.uint8).view(levels.dtype).astype(np.float32)
    return np.asarray(table[levels.view(np.uint8)])


@functools.cache
def _e4m3_by_upper_half() -> Array:
    floats = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.clip(floats, -448, 448).astype(LEVELS["float8_e4m3fn"]).view(np.uint8)
