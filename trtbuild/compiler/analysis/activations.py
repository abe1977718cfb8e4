"""Recognise an activation by what it computes, however it is spelt.

Its input is a 16-bit float, so trying all 65,536 of them is a proof.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import users
from trtbuild.model.structure import constant, op
from trtbuild.plugins.activations import ACTIVATIONS, erf, sigmoid
from trtbuild.shapes.feeds import Array

_MOST_NODES = 20
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power,
    "Sum": lambda *xs: functools.reduce(np.add, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Neg": np.negative, "Abs": np.abs, "Exp": np.exp, "Reciprocal": np.reciprocal, "Erf": erf,
    "Tanh": np.tanh, "Sigmoid": sigmoid, "Identity": lambda x: x,
    "Cast": lambda x, to, **_: x if to in (*_HALVES, ir.DataType.FLOAT) else x * np.nan,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "Clip": lambda x, min=None, max=None: np.clip(x, -np.inf if min is None else min, max),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: ACTIVATIONS["hard_swish"](x, 0),
    "Swish": lambda x, alpha=1.0: x * sigmoid(alpha * x),
    "Gelu": lambda x, approximate="none": (
        ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"](x, 0)
    ),
}  # fmt: skip

_Step = tuple[str, tuple[str | float | None, ...], tuple[tuple[str, Any], ...]]
"""An operator, its operands and its attributes. "0" is the input, and "1" the first result."""


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float
    nodes: list[ir.Node]
    """In order. Nothing else reads what they make, but for the last one's result."""

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def activation_of(x: ir.Value, rank: int = 1, *, may_upcast: bool = False) -> Activation | None:
    """Return the activation that alone reads `x`, which has at least `rank` axes."""
    if x.dtype is None or x.is_graph_output():
        return None
    made, steps, nodes, waiting, found = {x: "0"}, list[_Step](), list[ir.Node](), users(x), None
    while len(nodes) < _MOST_NODES:
        ready = (
            (n, step) for n in waiting if n.graph is x.graph and (step := _step(n, made, rank))
        )
        node, step = next(ready, (None, None))
        if node is None or step is None:
            break
        waiting.remove(node)
        result = node.outputs[0]
        made[result] = str(len(made))
        nodes.append(node)
        steps.append(step)
        is_closed = not waiting and result.dtype in (x.dtype, may_upcast and ir.DataType.FLOAT)
        if is_closed and (known := _identify(tuple(steps), x.dtype)):
            found = Activation(*known, nodes[:])
        if result.is_graph_output():
            break
        waiting += [user for user in users(result) if user not in waiting]
    return found


def _step(node: ir.Node, made: dict[ir.Value, str], rank: int) -> _Step | None:
    if op(node) not in _FUNCTIONS:
        return None
    operands: list[str | float | None] = []
    for value in node.inputs:
        if value is None or value in made:
            operands.append(None if value is None else made[value])
        elif (array := constant(value)) is not None and array.size == 1 and array.ndim <= rank:
            operands.append(float(array.item()))
        else:
            return None
    named = (a for a in node.attributes.values() if a.name != "consumed_inputs")
    return op(node), tuple(operands), tuple((a.name, a.value) for a in named)


@functools.lru_cache(256)
def _identify(steps: tuple[_Step, ...], dtype: ir.DataType) -> tuple[str, float] | None:
    if dtype not in _HALVES:
        return _named_outright(steps)
    with np.errstate(all="ignore"):
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy()).astype(np.float64)
        beyond = 2 * float(dtype.max)  # A sum may overflow, and then a Clip to the range matters.
        x = np.append(x[np.isfinite(x)], [-beyond, beyond])
        y = _evaluate(steps, x)
        alpha = -float(y[x == -1][0])
        # The graph's constants have been rounded to its type, so it is off by about as much.
        allowed = float(dtype.eps) * (np.abs(y) + 0.25 * np.minimum(np.abs(x), 1)) + 1e-12
        errors = {
            name: float(np.nan_to_num(np.abs(y - f(x, alpha)) / allowed, nan=np.inf).max())
            for name, f in ACTIVATIONS.items()
        }
    name = min(errors, key=errors.__getitem__)
    return (name, alpha if name == "leaky_relu" else 0.0) if errors[name] <= 1 else None


def _named_outright(steps: tuple[_Step, ...]) -> tuple[str, float] | None:
    """Return the activation of FP32 nodes, for which no trial is a proof."""
    match steps:
        case [("Relu" | "Sigmoid" as kind, _, _)]:
            return kind.lower(), 0.0
        case [("LeakyRelu", _, attributes)]:
            return "leaky_relu", dict(attributes).get("alpha", 0.01)
        case [("Swish", _, attributes)] if dict(attributes).get("alpha", 1) == 1:
            return "silu", 0.0
        case [("Sigmoid", _, _), ("Mul", ("0", "1") | ("1", "0"), _)]:
            return "silu", 0.0
    return None


def _evaluate(steps: tuple[_Step, ...], x: Array) -> Array:
    results = [x]
    for kind, operands, attributes in steps:
        given = (results[int(each)] if isinstance(each, str) else each for each in operands)
        results.append(_FUNCTIONS[kind](*given, **dict(attributes)))
    return results[-1]
