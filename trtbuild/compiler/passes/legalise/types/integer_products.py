"""Write a MatMul of integers, which TensorRT refuses, as a sum of products."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import floor_divided
from trtbuild.model.emit import Emitter

_HALF = 2**32


def _as_a_sum(place: Place, emit: Emitter) -> Results:
    (a, b), axis = inputs_of(place.node), -1
    if place.rank(b) > 1:
        b = b if place.rank(a) == 1 else emit("Unsqueeze", b, [-3])
        a, axis = emit("Unsqueeze", a, [-1]), -2
    products = emit("Mul", a, b)
    if place.dtype == ir.DataType.INT32:
        return [emit("ReduceSum", products, [axis], keepdims=0)]
    # By halves, as ONNX Runtime, which checks the graph, sums integers in float64.
    halves = floor_divided(emit, products, _HALF), emit("Mod", products, _HALF)
    high, low = (emit("ReduceSum", half, [axis], keepdims=0) for half in halves)
    return [emit("Add", emit("Mul", high, _HALF), low)]


_TYPES = ir.DataType.INT32, ir.DataType.INT64
REWRITE = Rewrite("MatMul", _as_a_sum, lambda place: place.dtype in _TYPES, opset=13)
