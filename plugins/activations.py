"""The activations that an epilogue can apply, in the order of activation.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from trtbuild.shapes.feeds import Array


def sigmoid(x: Array) -> Array:
    y: Array = 0.5 + 0.5 * np.tanh(0.5 * x)
    return y


def erf(x: Array) -> Array:
    """Return it to 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun. NumPy has none."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = 0.254829592 + t * (
        -0.284496736 + t * (1.421413741 + t * (t * 1.061405429 - 1.453152027))
    )
    y: Array = np.sign(x) * (1 - t * series * np.exp(-x * x))
    return y


ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "identity": lambda x, alpha: x,
    "relu": lambda x, alpha: np.maximum(x, 0),
    "silu": lambda x, alpha: x * sigmoid(x),
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "sigmoid": lambda x, alpha: sigmoid(x),
    "gelu": lambda x, alpha: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x, alpha: x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "quick_gelu": lambda x, alpha: x * sigmoid(1.702 * x),
    "hard_swish": lambda x, alpha: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard_sigmoid": lambda x, alpha: np.clip(x / 6 + 0.5, 0, 1),
    "relu6": lambda x, alpha: np.clip(x, 0, 6),
    "tanh": lambda x, alpha: np.tanh(x),
    "squared_relu": lambda x, alpha: np.maximum(x, 0) ** 2,
}


def number_of(activation: str) -> int:
    return list(ACTIVATIONS).index(activation)
