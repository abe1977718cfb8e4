"""The quantised convolutions."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.passes.legalise.contrib.parts import (
    attributes,
    channels_first,
    channels_last,
)
from trtbuild.compiler.passes.legalise.contrib.products import WINDOW
from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic, type_of
from trtbuild.compiler.passes.legalise.quantised.sums import centred, sums
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _integer(place: Place, emit: Emitter) -> Results:
    do, rank = Arithmetic(place, emit), place.rank(place.input(1))
    x, w = centred(do, 0, 2), centred(do, 1, 3, rank - 1)
    total = sums(do, "Conv", x, w, **attributes(place, WINDOW))
    return [do.stored(do("Round", total), ir.DataType.INT32)]  # Winograd's sums are not whole.


def _linear(place: Place, emit: Emitter) -> Results:
    do, rank = Arithmetic(place, emit), place.rank(place.input(3))
    x, w = centred(do, 0, 2), centred(do, 3, 5, rank - 1)
    if is_last := place.attribute("channels_last"):
        x = channels_first(emit, emit.value(x), rank)
    total = sums(do, "Conv", x, w, **attributes(place, WINDOW))
    total = do.fold("Add", total, do.read(8, rank - 2))
    steps = do.fold("Mul", total, do.fold("Div", do.scales(4, 1, rank - 2), do.read(6)))
    steps = channels_last(emit, emit.value(steps), rank) if is_last else steps
    return [do.rounded(steps, do.read(7), type_of(place.input(7)))]


conv_integer = Rewrite("ConvInteger", _integer, opset=11)
qlinear_conv = Rewrite("QLinearConv com.microsoft.QLinearConv", _linear, opset=11)
