"""Order and divide uint64 in int64, where the numbers from 2**63 on are negative."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import (
    UINT64,
    carried,
    floor_divided,
    restored,
)
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op


def _less(emit: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    differ = emit("Xor", emit("Less", a, 0), emit("Less", b, 0))
    return emit("Xor", emit("Less", a, b), differ)


def _compare(place: Place, emit: Emitter) -> Results:
    kind, (a, b) = op(place.node), (carried(emit, value) for value in inputs_of(place.node))
    result = _less(emit, a, b) if kind in ("Less", "GreaterOrEqual") else _less(emit, b, a)
    return [emit("Not", result) if kind.endswith("OrEqual") else result]


def _extreme(place: Place, emit: Emitter) -> Results:
    best, *others = (carried(emit, value) for value in inputs_of(place.node))
    for other in others:
        pair = (best, other) if op(place.node) == "Max" else (other, best)
        best = emit("Where", _less(emit, *pair), other, best)
    return [restored(emit, best, UINT64)]


def _divide(place: Place, emit: Emitter) -> Results:
    """Divide half of the dividend, which is positive, and double that. It is at most 1 short."""
    a, b = (carried(emit, value) for value in inputs_of(place.node))
    half = floor_divided(emit, a, 2)
    half = emit("Sub", half, emit("Where", emit("Less", a, 0), -(2**63), 0))
    quotient = emit("Where", emit("Less", b, 0), 0, emit("Mul", emit("Div", half, b), 2))
    is_exact = _less(emit, emit("Sub", a, emit("Mul", quotient, b)), b)
    quotient = emit("Add", quotient, emit("Where", is_exact, 0, 1))
    result = quotient if op(place.node) == "Div" else emit("Sub", a, emit("Mul", quotient, b))
    return [restored(emit, result, UINT64)]


REWRITES = tuple(
    Rewrite(operators, make, lambda place: place.dtype == UINT64, opset=11)
    for operators, make in (
        ("Less LessOrEqual Greater GreaterOrEqual", _compare),
        ("Max Min", _extreme),
        ("Div Mod", _divide),
    )
)
