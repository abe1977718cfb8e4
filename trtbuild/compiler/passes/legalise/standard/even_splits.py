"""Read a tensor that is split into a varying number of equal parts from that tensor itself."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op


def _split_of(place: Place) -> Place | None:
    """Return the SplitToSequence that made the node's sequence, unless its parts can be listed."""
    node = place.x.producer()
    if not node or op(node) != "SplitToSequence":
        return None
    split = Place(node, place.opset, place.sizes, unit=place.unit)
    if (each := split.input(1)) and (split.rank(each) or not split.attribute("keepdims", 1)):
        return None
    is_listed = split.fixed(split.dims()[split.attribute("axis", 0)]) is not None
    return None if is_listed and (not each or split.settled(1) is not None) else split


def _from_the_tensor(place: Place, emit: Emitter) -> Results:
    split = _split_of(place)
    if split is None:
        raise NoMatchError("its sequence has changed")
    x, axis, given = split.x, split.attribute("axis", 0) % split.rank(), split.input(1)
    each = emit.cast(given, ir.DataType.INT64) if given else emit.value(1)
    is_squeezed = not given and not split.attribute("keepdims", 1)
    if op(place.node) == "ConcatFromSequence":
        return [_joined(place, emit, x, axis, is_squeezed)]
    count = emit("Div", emit("Add", emit.length(x, axis), emit("Sub", each, 1)), each)
    if op(place.node) == "SequenceLength":
        return [count]
    position = emit.cast(emit.reshape(place.input(1)), ir.DataType.INT64)
    if not given:
        return [
            emit("Gather", x, position if is_squeezed else emit.reshape(position, 1), axis=axis)
        ]
    is_back = emit("Less", position, 0)
    start = emit("Mul", emit("Where", is_back, emit("Add", position, count), position), each)
    start = emit.reshape(start, 1)
    return [emit("Slice", x, start, emit("Add", start, each), [axis])]


def _joined(place: Place, emit: Emitter, x: ir.Value, axis: int, is_squeezed: bool) -> ir.Value:
    rank = place.rank(x)
    target = place.attribute("axis") % rank
    is_same = bool(place.attribute("new_axis")) == is_squeezed and (is_squeezed or target == axis)
    expect(is_same, "it joins a varying number of parts otherwise than they were split")
    order = [other for other in range(rank) if other != axis]
    return emit("Transpose", x, perm=[*order[:target], axis, *order[target:]])


REWRITE = Rewrite("SequenceAt SequenceLength ConcatFromSequence", _from_the_tensor, _split_of)
