"""A quantised layer's operands, the same for the simulation and for the graph."""

from __future__ import annotations

import base64
from dataclasses import dataclass

import numpy as np

from trtbuild.artifact.quantisation import Scaling
from trtbuild.compiler.quantisation.layers import Layer
from trtbuild.compiler.quantisation.levels import scale_for, to_levels
from trtbuild.precisions import Precision
from trtbuild.shapes.feeds import Array


def packed(vector: Array) -> str:
    return base64.b64encode(vector.astype("<f2").tobytes()).decode()


def unpacked(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float32)


def along(vector: Array, axis: int, rank: int) -> Array:
    """Return it so that it broadcasts along that axis."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


class Weights:
    """A layer's weights as FP16 holds them, in the order [group, result, input, the rest]."""

    def __init__(self, layer: Layer) -> None:
        assert layer.weights is not None
        self._axes = layer.weight_axes[::-1]
        turned = np.moveaxis(layer.weights, self._axes, (0, 1))
        self._shape = turned.shape
        grouped = turned.reshape(layer.groups, -1, *turned.shape[1:2], turned[0, 0].size)
        self.array = grouped.astype(np.float16).astype(np.float32)

    def by_input(self, vector: Array) -> Array:
        return vector.reshape(len(self.array), 1, -1, 1)

    def largest_by_input(self) -> Array:
        return np.ravel(np.abs(self.array).max((1, 3)))

    def as_given(self, array: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(array.reshape(self._shape), (0, 1), self._axes))

    def quantised(self, scaling: Scaling, precision: Precision) -> QuantisedWeights:
        factors = unpacked(scaling.smoothing) if scaling.smoothing else None
        exact = self.array if factors is None else self.array / self.by_input(factors)
        scales = scale_for(np.abs(exact).max((2, 3), keepdims=True), precision)
        levels, correction = to_levels(exact / scales, precision), None
        if scaling.means:
            means = self.by_input(unpacked(scaling.means) * (1 if factors is None else factors))
            lost = exact - levels * scales
            lost *= means
            correction = lost.sum((2, 3)).ravel()
        return QuantisedWeights(self.as_given(levels), scales.ravel(), correction)


@dataclass(frozen=True)
class QuantisedWeights:
    levels: Array
    """As float32."""
    scales: Array
    """One for each channel of the result."""
    correction: Array | None
    """What the result loses on average, by channel."""


def rounded_input(layer: Layer, scaling: Scaling, x: Array, precision: Precision) -> Array:
    factor = np.full(1, 1 / scaling.scale, np.float32)
    if scaling.smoothing:
        factor = along(unpacked(scaling.smoothing), layer.axis, x.ndim) * factor
    levels = to_levels(x * factor, precision)
    levels *= np.float32(scaling.scale)
    return levels
