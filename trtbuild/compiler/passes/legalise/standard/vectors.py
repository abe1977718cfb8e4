"""Give a second axis to the vectors that TensorRT's Softmax and batched MatMul refuse."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _softmax(place: Place, emit: Emitter) -> Results:
    (row,) = place.again(emit, emit.reshape(place.x, 1, -1), axis=1)
    return [emit.reshape(row, -1)]


def _ranks(place: Place) -> list[int]:
    return [0 if value.shape is None else len(value.shape) for value in inputs_of(place.node)]


def _product(place: Place, emit: Emitter) -> Results:
    a, b = inputs_of(place.node)
    return [emit("Squeeze", emit("MatMul", emit("Unsqueeze", a, [0]), b), [-2])]


REWRITES = (
    Rewrite("Softmax", _softmax, lambda place: _ranks(place) == [1]),
    Rewrite("MatMul", _product, lambda p: _ranks(p)[0] == 1 and _ranks(p)[1] > 2, opset=13),
)
