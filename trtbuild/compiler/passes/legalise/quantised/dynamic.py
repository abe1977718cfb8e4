"""Quantisation by the range of the tensor at hand."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter

_ZERO, _ONE, _TOP = np.float32(0), np.float32(1), np.float32(255)


def _quantised(do: Arithmetic) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Emit the first input's levels, scale and zero point, all as floats."""
    x = do.place.x
    low, high = (do(kind, do(f"Reduce{kind}", x, keepdims=0), _ZERO) for kind in ("Min", "Max"))
    span = do("Sub", high, low)
    scale = do("Where", do("Equal", span, _ZERO), _ONE, do("Div", span, _TOP))
    zero = do("Round", do("Div", do("Neg", low), scale))
    return do("Clip", do("Add", do("Round", do("Div", x, scale)), zero), _ZERO, _TOP), scale, zero


def dynamic_steps(do: Arithmetic) -> tuple[ir.Value, ir.Value]:
    """Emit the first input's levels less their zero point, and their scale."""
    levels, scale, zero = _quantised(do)
    return do("Sub", levels, zero), scale


def _make(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    levels, scale, zero = _quantised(do)
    # A product of scales is too small for FP16.
    do.keep(user for user in place.node.outputs[1].consumers() if user.op_type == "Mul")
    return [do.stored(levels, ir.DataType.UINT8), scale, do.stored(zero, ir.DataType.UINT8)]


dynamic_quantize = Rewrite("DynamicQuantizeLinear", _make, opset=11)
