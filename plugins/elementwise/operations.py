"""The operations that a chain may hold. Each has a function of the same name in chain.cuh.

Floats are held in FP32 whatever their type. Only `Cast` and a store round them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trtbuild.plugins.activations import erf
from trtbuild.shapes.feeds import Array

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int8", "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")
TYPES = (*NUMBERS, "bool")
INDEX = "int32"
_SUMMED = (*FLOATS, "int64", "int32")


class Operation(NamedTuple):
    function: Callable[..., Any]
    operands: str
    """A letter for each: `t` has the operation's type, `b` is a bool, and `a` is anything."""
    types: tuple[str, ...]
    is_test: bool = False
    """Whether its result is a bool, and not of its type."""
    cost: int = 1
    """Roughly, in instructions."""


def dtype_of(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def held_as(name: str) -> str:
    return "float32" if name in FLOATS else name


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _quotient(a: Array, b: Array) -> Any:
    return a.astype(np.uint32) // b.astype(np.uint32)


def _erf(x: Array) -> Any:
    x = x.astype(np.float64)
    series = 2 / np.sqrt(np.pi) * x * (1 - x * x / 3 * (1 - x * x * 0.3 * (1 - x * x * 5 / 21)))
    return np.where(np.abs(x) < 0.25, series, erf(x))  # Small results keep their digits.


OPERATIONS = {
    "Add": Operation(np.add, "tt", NUMBERS),
    "Sub": Operation(np.subtract, "tt", NUMBERS),
    "Mul": Operation(np.multiply, "tt", NUMBERS),
    "Div": Operation(_divide, "tt", NUMBERS, cost=8),
    "Mod": Operation(np.mod, "tt", INTEGERS, cost=20),
    "Fmod": Operation(np.fmod, "tt", NUMBERS, cost=20),
    "Quotient": Operation(_quotient, "tt", (INDEX,)),
    "Pow": Operation(np.power, "tt", FLOATS, cost=60),
    "Min": Operation(np.minimum, "tt", NUMBERS),
    "Max": Operation(np.maximum, "tt", NUMBERS),
    "Neg": Operation(np.negative, "t", NUMBERS),
    "Abs": Operation(np.abs, "t", NUMBERS),
    "Sign": Operation(np.sign, "t", NUMBERS),
    "Floor": Operation(np.floor, "t", FLOATS),
    "Ceil": Operation(np.ceil, "t", FLOATS),
    "Round": Operation(np.rint, "t", FLOATS),
    "Sqrt": Operation(np.sqrt, "t", FLOATS, cost=8),
    "Exp": Operation(np.exp, "t", FLOATS, cost=8),
    "Log": Operation(np.log, "t", FLOATS, cost=25),
    "Sin": Operation(np.sin, "t", FLOATS, cost=30),
    "Cos": Operation(np.cos, "t", FLOATS, cost=30),
    "Tanh": Operation(np.tanh, "t", FLOATS, cost=10),
    "Erf": Operation(_erf, "t", FLOATS, cost=25),
    "Sigmoid": Operation(lambda x: 1 / (1 + np.exp(-x)), "t", FLOATS, cost=12),
    "Softplus": Operation(lambda x: np.logaddexp(x, 0), "t", FLOATS, cost=35),
    "Equal": Operation(np.equal, "tt", TYPES, is_test=True),
    "Less": Operation(np.less, "tt", NUMBERS, is_test=True),
    "LessOrEqual": Operation(np.less_equal, "tt", NUMBERS, is_test=True),
    "And": Operation(np.bitwise_and, "tt", BITS),
    "Or": Operation(np.bitwise_or, "tt", BITS),
    "Xor": Operation(np.bitwise_xor, "tt", BITS),
    "Not": Operation(np.invert, "t", BITS),
    "Where": Operation(np.where, "btt", TYPES),
    "Cast": Operation(lambda x: x, "a", TYPES),
    "ReduceSum": Operation(np.add, "t", _SUMMED),
    "ReduceMax": Operation(np.maximum, "t", _SUMMED),
    "ReduceMin": Operation(np.minimum, "t", _SUMMED),
}
REDUCTIONS = "ReduceSum", "ReduceMax", "ReduceMin"
"""They fold their operand along a part's loop with their function."""
