"""Replace a sequence whose length is known by its tensors."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op, subgraphs

MOST_ELEMENTS = 1024


def elements(value: ir.Value | None) -> list[ir.Value]:
    """Return a sequence's tensors. The rewrites leave each as a SequenceConstruct for the next."""
    node = value and value.producer()
    if node and op(node) == "Identity":
        return elements(node.inputs[0])
    if not node or op(node) not in ("SequenceConstruct", "SequenceEmpty"):
        raise NoMatchError("the length of its sequence is not known")
    return inputs_of(node)


def sequence_of(emit: Emitter, tensors: Sequence[ir.Value], like: ir.Value) -> ir.Value:
    if tensors:
        return emit("SequenceConstruct", *tensors)
    return emit("SequenceEmpty", dtype=int(like.dtype or ir.DataType.FLOAT))


def _position(place: Place, index: int, length: int) -> int:
    position = place.number(index, "position")
    is_inside = -length <= position < length + (op(place.node) == "SequenceInsert")
    expect(is_inside, "its position is outside its sequence")
    return position


def _insert(place: Place, emit: Emitter) -> Results:
    tensors = elements(place.x)
    position = _position(place, 2, len(tensors)) if place.input(2) else len(tensors)
    tensors.insert(position, inputs_of(place.node)[1])
    return [sequence_of(emit, tensors, place.x)]


def _erase(place: Place, emit: Emitter) -> Results:
    tensors = elements(place.x)
    expect(tensors, "its sequence is empty")
    del tensors[_position(place, 1, len(tensors)) if place.input(1) else -1]
    return [sequence_of(emit, tensors, place.x)]


def _at(place: Place, emit: Emitter) -> Results:
    tensors = elements(place.x)
    if place.settled(1) is not None:
        return [tensors[_position(place, 1, len(tensors))]]
    expect(len({*map(place.dims, tensors)}) == 1, "it chooses between tensors of unequal shapes")
    stacked = emit("Concat", *(emit("Unsqueeze", tensor, [0]) for tensor in tensors), axis=0)
    return [emit("Gather", stacked, emit.reshape(place.input(1)))]


def _concat(place: Place, emit: Emitter) -> Results:
    tensors, axis = elements(place.x), place.attribute("axis")
    expect(tensors, "its sequence is empty")
    if place.attribute("new_axis"):
        tensors = [emit("Unsqueeze", tensor, [axis]) for tensor in tensors]
    return [emit("Concat", *tensors, axis=axis)]


def _map(place: Place, emit: Emitter) -> Results:
    count, (body,) = len(elements(place.x)), subgraphs(place.node)
    columns = [
        elements(value) if isinstance(value.type, ir.SequenceType) else [value] * count
        for value in inputs_of(place.node)
    ]
    expect(all(len(column) == count for column in columns), "its sequences differ in length")
    rows = [emit.inline(body, *arguments) for arguments in zip(*columns, strict=True)]
    return [
        sequence_of(emit, [row[index] for row in rows], output)
        for index, output in enumerate(place.node.outputs)
    ]


def _split(place: Place, emit: Emitter) -> Results:
    axis, split = place.attribute("axis", 0), place.input(1)
    if split and place.rank(split):
        count, sizes = place.fixed(place.dims(split)[0]), emit.cast(split, ir.DataType.INT64)
        expect(count and count <= MOST_ELEMENTS, "the number of its parts varies, or is large")
        return [
            emit("SequenceConstruct", *emit.many("Split", count or 0, place.x, sizes, axis=axis))
        ]
    each = place.number(1, "split") if split else 1
    expect(not split or place.attribute("keepdims", 1), "ONNX and its runtime differ on its rank")
    expect(each > 0, "its parts are empty")
    count = place.fixed((place.dims()[axis] + each - 1) // each)
    expect(count and count <= MOST_ELEMENTS, "the number of its parts varies, or is large")
    if not split and not place.attribute("keepdims", 1):
        parts = [emit("Gather", place.x, index, axis=axis) for index in range(count or 0)]
    else:
        parts = [emit.slice(place.x, axis, n * each, (n + 1) * each) for n in range(count or 0)]
    return [emit("SequenceConstruct", *parts)]


REWRITES = (
    Rewrite("SplitToSequence", _split, opset=13),
    Rewrite("SequenceInsert", _insert),
    Rewrite("SequenceErase", _erase),
    Rewrite("SequenceMap", _map),
    Rewrite("SequenceAt", _at, opset=13),
    Rewrite("SequenceLength", lambda place, emit: [emit.value(len(elements(place.x)))]),
    Rewrite("ConcatFromSequence", _concat, opset=13),
)
