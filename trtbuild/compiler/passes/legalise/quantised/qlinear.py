"""The operators on bytes that are an operator on floats between Q/DQ."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.contrib.parts import (
    attributes,
    channels_first,
    channels_last,
    microsoft,
)
from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic, type_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter

_POOLING = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"


def _begin(place: Place, emit: Emitter) -> tuple[Arithmetic, str]:
    do = Arithmetic(place, emit)
    do.note("a result at the middle of two levels may take the other one")
    return do, place.node.op_type.removeprefix("QLinear")


@microsoft("QLinearAdd QLinearMul")
def binary(place: Place, emit: Emitter) -> Results:
    do, kind = _begin(place, emit)
    return [do.quantised(do(kind, do.real(0), do.real(3)), 6)]


@microsoft("QLinearLeakyRelu QLinearSigmoid")
def activation(place: Place, emit: Emitter) -> Results:
    do, kind = _begin(place, emit)
    return [do.quantised(do(kind, do.real(0), **attributes(place, "alpha")), 3)]


@microsoft("QLinearAveragePool QLinearGlobalAveragePool")
def pool(place: Place, emit: Emitter) -> Results:
    (do, kind), is_last = _begin(place, emit), place.attribute("channels_last")
    x = channels_first(emit, do.real(0), place.rank()) if is_last else do.real(0)
    y = do(kind, x, **attributes(place, _POOLING))
    return [do.quantised(channels_last(emit, y, place.rank()) if is_last else y, 3)]


@microsoft("QLinearSoftmax")
def softmax(place: Place, emit: Emitter) -> Results:
    do, axis = Arithmetic(place, emit), place.attribute("axis", -1)
    do.note("a result may be one level from that of ONNX Runtime's table")
    x = do.real(0)
    if place.attribute("opset") >= 13:
        return [do.quantised(do("Softmax", x, axis=axis), 3)]
    rows = do("Softmax", do("Flatten", x, axis=axis), axis=1)
    return [do.quantised(do("Reshape", rows, emit("Shape", x)), 3)]


@microsoft("QLinearConcat")
def concat(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    parts = map(do.real, range(2, len(place.node.inputs), 3))
    return [do.quantised(do("Concat", *parts, axis=place.attribute("axis")), 0)]


@microsoft("QLinearWhere")
def where(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    return [do.quantised(do("Where", place.x, do.real(1), do.real(4)), 7)]


@microsoft("NhwcMaxPool")
def max_pool(place: Place, emit: Emitter) -> Results:
    do, rank = Arithmetic(place, emit), len(place.attribute("kernel_shape")) + 2
    x = channels_first(emit, emit.value(do.levels(place.x)), rank)
    y = emit("MaxPool", x, **attributes(place, f"{_POOLING} dilations"))
    return [do.stored(channels_last(emit, y, rank), type_of(place.x))]
