"""Products of integers, as products of floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic, Operand
from trtbuild.model.structure import op
from trtbuild.shapes.statistics import LARGEST

_WIDEST = 255
"""The farthest that a byte is from its zero point."""


def centred(do: Arithmetic, index: int, zero: int, trailing: int = 0) -> Operand:
    """Return an input less its zero point, which if a vector gets that many more axes."""
    return do.fold("Sub", do.levels(do.place.input(index)), do.read(zero, trailing))


def sums(do: Arithmetic, kind: str, x: Operand, w: Operand, **attributes: Any) -> Operand:
    """Emit a MatMul or a Conv of centred bytes, which TF32, FP16 and BF16 all hold exactly."""
    precision, most = do.place.unit.precision, math.inf
    if not isinstance(w, ir.Value):
        axes = tuple(range(1, w.ndim)) if kind == "Conv" else max(w.ndim - 2, 0)
        most = _WIDEST * float(np.abs(w).sum(axes).max(initial=0))
    elif kind == "MatMul" and not do.place.attribute("transA"):
        depth = do.place.sizes().dims.get(do.place.x, (None,))[-1]
        most = _WIDEST**2 * depth if isinstance(depth, int) else most
    if most > 2**24:
        do.note("a sum above 2^24 is rounded, by 6e-8 of itself at each step")
    # Smaller weights keep every sum that there can be inside FP16, and lose nothing.
    shrink = np.array(2 ** math.ceil(math.log2(min(max(most / LARGEST, 1), 2**30))), np.float32)
    if not precision.is_reduced or shrink > 2**14 or _is_wanted_whole(do.place.node.outputs[0]):
        return do(kind, x, w, **attributes)
    error = 2.0 ** -(ir.DataType.from_numpy(np.dtype(precision.dtype)).mantissa_bitwidth + 1)
    do.note(f"each sum is rounded to {precision.name}, by up to {error:.0e} of itself")
    return do.fold("Mul", do.emit(kind, x, do.fold("Div", w, shrink), **attributes), shrink)


def _is_wanted_whole(result: ir.Value) -> bool:
    """Return whether anything reads the sums as integers."""
    is_scaled = all(op(user) == "Cast" for user in result.consumers())
    return result.dtype == ir.DataType.INT32 and (result.is_graph_output() or not is_scaled)
