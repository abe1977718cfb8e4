"""Write the recurrent layers that TensorRT refuses as ones that it has."""

from __future__ import annotations

from typing import Any

import numpy as np

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter

_PER_DIRECTION = (1, 2, 3, 5, 6, 7)
"""The inputs whose first axis is the direction."""
_ALPHAS = {"affine", "leakyrelu", "thresholdedrelu", "scaledtanh", "hardsigmoid", "elu"}
_BETAS = {"affine", "scaledtanh", "hardsigmoid"}


def _directions_differ(place: Place) -> bool:
    if place.attribute("direction") != "bidirectional" or place.attribute("layout"):
        return False
    return _activations(place, 0) != _activations(place, 1)


def _activations(place: Place, direction: int) -> dict[str, Any]:
    """Return one direction's activations. Only some of them take an alpha or a beta."""
    names = place.attribute("activations", ())
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    found = {"activations": list(halves[direction]) or None}
    for attribute, takers in (("activation_alpha", _ALPHAS), ("activation_beta", _BETAS)):
        numbers = list(place.attribute(attribute, ()))
        first = sum(name.lower() in takers for name in halves[0])
        found[attribute] = (numbers[first:] if direction else numbers[:first]) or None
    return found


def _each_direction_alone(place: Place, emit: Emitter) -> Results:
    halves = []
    for n, direction in enumerate(("forward", "reverse")):
        inputs = (
            emit.slice(value, 0, n, n + 1) if value and index in _PER_DIRECTION else value
            for index, value in enumerate(place.node.inputs)
        )
        halves.append(place.again(emit, *inputs, direction=direction, **_activations(place, n)))
    return [
        emit("Concat", *pair, axis=int(index == 0)) if pair[0].name else None
        for index, pair in enumerate(zip(*halves, strict=True))
    ]


def _coupled_gates(place: Place, emit: Emitter) -> Results:
    """Give the forget gate the input gate's weights negated, as 1 - sigmoid(x) = sigmoid(-x)."""
    gates = place.attribute("activations", ())[::3]
    expect(all(name.lower() == "sigmoid" for name in gates), "its gates are not sigmoids")
    expect(not place.input(7), "it has peepholes")
    size, inputs = place.attribute("hidden_size"), list(place.node.inputs)
    rows = np.arange(4 * size).reshape(4, size)[[0, 1, 0, 3]].ravel()
    signs = np.repeat([1, 1, -1, 1], size).astype(place.dtype.numpy())
    for index in (1, 2):
        inputs[index] = emit("Mul", emit("Gather", inputs[index], rows, axis=1), signs[:, None])
    if bias := place.input(3):
        both = emit("Gather", bias, np.concatenate([rows, rows + 4 * size]), axis=1)
        inputs[3] = emit("Mul", both, np.tile(signs, 2))
    return place.again(emit, *inputs, input_forget=None)


REWRITES = (
    Rewrite("RNN GRU LSTM", _each_direction_alone, _directions_differ, opset=11),
    Rewrite("LSTM", _coupled_gates, lambda place: place.attribute("input_forget")),
)
