"""The LSTM of a dynamically quantised model."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.contrib.parts import (
    attributes,
    microsoft,
    transposed,
)
from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic
from trtbuild.compiler.passes.legalise.quantised.dynamic import dynamic_steps
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter

_SETTINGS = "activation_alpha activation_beta activations clip direction hidden_size input_forget"


@microsoft("DynamicQuantizeLSTM")
def lstm(place: Place, emit: Emitter) -> Results:
    do, weights = Arithmetic(place, emit), []
    for index, first in ((1, 8), (2, 10)):
        directions = 1 + (place.attribute("direction") == "bidirectional")
        scale, zero = (
            do.shaped(do.levels(place.input(n)), directions, 1, -1) for n in (first, first + 1)
        )
        real = do.fold("Mul", do.fold("Sub", do.levels(place.input(index)), zero), scale)
        weights.append(transposed(emit, emit.value(real), [0, 2, 1]))
    do.note("its state is not rounded to 8 bits at each step, which moves it by up to 1/255")
    inputs = do("Mul", *dynamic_steps(do)), *weights, *place.node.inputs[3:8]
    return emit.many("LSTM", 3, *inputs, **attributes(place, _SETTINGS))
