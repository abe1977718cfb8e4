"""Compute on small and unsigned integers in their carriers, and wrap what may overflow."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import (
    UINT64,
    carried,
    carrier,
    is_small,
    restored,
    wrapped,
)
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op

MOVES = """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity OneHot Pad
Reshape ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze
Where"""
_ORDERING = """ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min Mod ReduceMax
ReduceMin Relu Sign TopK"""
_SCATTERS = "Scatter ScatterElements ScatterND"
_OVERFLOWING = "Add CumSum MatMul Mul Neg ReduceProd ReduceSum Sub"


def is_quantised(place: Place) -> bool:
    """Return whether it only moves or pools bytes between a Q and a DQ, where TensorRT has them."""
    passing = {*MOVES.split(), "MaxPool", "Resize"} - {"Shape", "Size"}
    pending, seen = [place.node], set[ir.Node]()
    while pending:
        if op(node := pending.pop()) == "DequantizeLinear":
            return True
        if op(node) in passing and node not in seen:
            seen.add(node)
            pending += [user for v in node.outputs if is_small(v) for user in v.consumers()]
    return False


def _has_small_integers(place: Place) -> bool:
    return any(map(is_small, place.node.inputs)) and not is_quantised(place)


def _in_carriers(place: Place, emit: Emitter) -> Results:
    kind, dtypes = op(place.node), [value.dtype for value in place.node.outputs]
    reduction = place.attribute("reduction", "none")
    is_ordered = kind in (*_ORDERING.split(), "Abs", "Div") or reduction in ("min", "max")
    expect(not is_ordered or place.dtype != UINT64, "it orders numbers of type uint64")
    expect(all(dtypes), "the type of its result is not known")
    may_overflow = kind in _OVERFLOWING.split() or reduction in ("add", "mul")
    may_overflow |= kind in ("Abs", "Div") and place.dtype.is_signed()
    inputs = [value and carried(emit, value) for value in place.node.inputs]
    results = place.again(emit, *inputs)
    pairs = list(zip(results, filter(None, dtypes), strict=True))
    for value, dtype in pairs:
        value.type = ir.TensorType(carrier(dtype))
    return [restored(emit, wrapped(emit, v, t) if may_overflow else v, t) for v, t in pairs]


REWRITE = Rewrite(
    f"{MOVES} {_ORDERING} {_SCATTERS} {_OVERFLOWING} Abs Div Equal",
    _in_carriers,
    _has_small_integers,
    opset=12,  # The first whose Min, Max and Clip take integers.
)
