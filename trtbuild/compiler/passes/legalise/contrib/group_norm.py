"""The group norms of diffusion models."""

from __future__ import annotations

import numpy as np

from trtbuild.compiler.passes.legalise.contrib.parts import (
    channels_first,
    channels_last,
    float_type,
    measured,
    microsoft,
    number,
    plus,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


@microsoft("GroupNorm SkipGroupNorm")
def group_norm(place: Place, emit: Emitter) -> Results:
    dtype, groups, total = float_type(place), place.attribute("groups"), place.x
    is_last = place.attribute("channels_last", 1)
    if skip := place.input(3):
        if place.rank(skip) == 2:
            skip = emit("Unsqueeze", skip, [1, 2] if is_last else [2, 3])
        bias = place.input(4)
        bias = bias if is_last or not bias else emit.reshape(bias, -1, 1, 1)
        total = measured(place, plus(emit, total, skip, bias), "sum")
    x = channels_first(emit, total, 4) if is_last else total
    affine = number(np.ones(groups), dtype), number(np.zeros(groups), dtype)
    epsilon = place.attribute("epsilon", 1e-5)
    y = emit("InstanceNormalization", emit.reshape(x, 0, groups, -1), *affine, epsilon=epsilon)
    gain, shift = (emit.cast(emit.reshape(v, -1, 1, 1), dtype) for v in place.node.inputs[1:3])
    y = emit("Add", emit("Mul", emit("Reshape", y, emit("Shape", x)), gain), shift)
    if place.attribute("activation"):
        y = emit("Mul", measured(place, y, "normal"), emit("Sigmoid", y))
    return [channels_last(emit, y, 4) if is_last else y, total]
