"""Write as comparisons the OneHot, Hardmax and EyeLike whose sizes are not constant."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant

_INT64 = ir.DataType.INT64


def _hits(emit: Emitter, indices: ir.Value, depth: ir.Value, after: int) -> ir.Value:
    """Emit where `indices` equal the position along an axis that has `after` others after it."""
    return emit("Equal", indices, emit.reshape(emit("Range", 0, depth, 1), -1, *[1] * after))


def _one_hot(place: Place, emit: Emitter) -> Results:
    indices, depth, values = inputs_of(place.node)
    rank = place.rank() + 1
    axis, depth = place.attribute("axis", -1) % rank, emit.reshape(emit.cast(depth, _INT64))
    indices = emit("Unsqueeze", emit.cast(indices, _INT64), [axis])
    indices = emit("Where", emit("Less", indices, 0), emit("Add", indices, depth), indices)
    on, off = (emit("Gather", values, index) for index in (1, 0))
    return [emit("Where", _hits(emit, indices, depth, rank - 1 - axis), on, off)]


def _hardmax(place: Place, emit: Emitter) -> Results:
    x, rank = place.x, place.rank()
    axis = place.attribute("axis", -1 if place.opset >= 13 else 1) % rank
    if place.opset < 13:  # It then took in every axis from that one on.
        x, rank, axis = emit("Flatten", x, axis=axis), 2, 1
    hits = _hits(emit, emit("ArgMax", x, axis=axis), emit.length(x, axis), rank - 1 - axis)
    return [emit("Reshape", emit.cast(hits, place.dtype), emit("Shape", place.x))]


def _eye_like(place: Place, emit: Emitter) -> Results:
    rows = emit("Add", emit.reshape(emit.positions(place.x, 0), -1, 1), place.attribute("k", 0))
    dtype = ir.DataType(place.attribute("dtype", place.dtype))
    return [emit.cast(_hits(emit, rows, emit.length(place.x, 1), 0), dtype)]


def _is_dynamic(place: Place) -> bool:
    return place.sizes().static(place.x) is None


REWRITES = (
    Rewrite("OneHot", _one_hot, lambda place: constant(place.input(1)) is None, opset=13),
    Rewrite("Hardmax", _hardmax, _is_dynamic, opset=11),
    Rewrite("EyeLike", _eye_like, _is_dynamic, opset=11),
)
OLD_HARDMAX = Rewrite("Hardmax", _hardmax, lambda place: place.opset < 13, opset=11)
