"""Rounding to the levels of INT8 and FP8, as QuantizeLinear does."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.precisions import Precision
from trtbuild.shapes.feeds import Array

_SCALES = np.finfo(np.float16)
_EXPONENT = np.uint32(0x7F800000)


def level_type(precision: Precision) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(precision.levels))


def scale_for(largest: Array | float, precision: Precision) -> Array:
    """Return the least scale whose levels reach that far, of those that are normal in FP16."""
    exact = np.clip(np.float64(largest) / precision.largest, _SCALES.tiny, _SCALES.max)
    near = exact.astype(np.float16)
    return np.where(near < exact, np.nextafter(near, _SCALES.max), near).astype(np.float32)


def to_levels(steps: Array, precision: Precision) -> Array:
    """Round float32s in place to the nearest level, with ties to even, and saturating."""
    dtype = level_type(precision)
    np.clip(steps, dtype.min, dtype.max, out=steps)
    if dtype.is_integer():
        return np.rint(steps, out=steps)
    # Adding a number whose last bit is worth one level rounds, many times faster than a cast.
    magic = (steps.view(np.uint32) & _EXPONENT).view(np.float32)
    np.maximum(magic, np.float32(dtype.tiny), out=magic)
    magic *= np.float32(1.5 * 2 ** (23 - dtype.mantissa_bitwidth))
    steps += magic
    steps -= magic
    return steps
