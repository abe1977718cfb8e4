"""The two kinds of cell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.recurrent.layer import GRU_LINEAR_FIRST, GRU_RESET_FIRST, LSTM, Layer
from trtbuild.shapes.feeds import Array


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.tanh(x / 2) / 2 + 0.5)


@dataclass(frozen=True)
class Lstm(Layer):
    """ONNX's LSTM. A unit's sums are in its order: input, output, forget and cell."""

    output_count = 3
    gates = 4

    @property
    def cell(self) -> int:
        return LSTM

    def step(self, x: Array, weights: Array, *states: Array) -> tuple[Array, ...]:
        given, shown, kept, fresh = x + states[0] @ weights
        c = _sigmoid(kept) * states[1] + _sigmoid(given) * np.tanh(fresh)
        return _sigmoid(shown) * np.tanh(c), c

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        whole = cls("bidirectional", "xwlhc", batch_first_y=True, constant_weights=True)
        yield whole, whole.example(random, "float16", 11, 9, 43)


@dataclass(frozen=True)
class Gru(Layer):
    """ONNX's GRU. A unit's sums are its update gate's, its reset gate's, and two for its candidate.

    Those are the recurrent bias, to which the recurrent product is added, and the input's part.
    """

    linear_before_reset: bool = False

    output_count = 2
    gates = 3

    @property
    def cell(self) -> int:
        return GRU_LINEAR_FIRST if self.linear_before_reset else GRU_RESET_FIRST

    def step(self, x: Array, weights: Array, *states: Array) -> tuple[Array, ...]:
        (h,) = states
        update, reset = _sigmoid(x[:2] + h @ weights[:2])
        if self.linear_before_reset:
            fresh = np.tanh(reset * (h @ weights[2] + x[2]) + x[3])
        else:
            fresh = np.tanh(reset * h @ weights[2] + x[2] + x[3])
        return (fresh + update * (h - fresh),)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        backwards = cls("reverse", "xwh", batch_first_x=True)
        yield backwards, backwards.example(random, "bfloat16", 7, 5, 150)
