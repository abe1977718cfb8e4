"""ONNX's elementwise operators, in a chain's few operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.elementwise.site import Site
from trtbuild.model.structure import input_at, op
from trtbuild.plugins.elementwise.operations import FLOATS

Rule = Callable[[Site], int]


def _plain(name: str) -> Rule:
    return lambda s: s.do(name, *map(s.operand, range(len(s.x.node.inputs))))


def _folded(name: str) -> Rule:
    return lambda s: functools.reduce(
        lambda a, b: s.do(name, a, b), [*map(s.operand, range(len(s.x.node.inputs)))]
    )


def _exact(site: Site, operand: int) -> int:
    return site.steps.rounded(site.operand(operand), site.type_at(operand))


def _stepwise(name: str, *order: int) -> Rule:
    """Return the rule of an operation that jumps, so that its operands' rounding matters."""
    return lambda s: s.do(name, *(_exact(s, n) for n in order), dtype=s.type_at(0))


def _cast(site: Site) -> int:
    return site.steps.cast(site.operand(0), site.type_at(0), site.dtype)


def _mod(site: Site) -> int:
    return _stepwise("Fmod" if site.x.attribute("fmod") else "Mod", 0, 1)(site)


def _pow(site: Site) -> int:
    x, power = site.operand(0), site.x.contents[1]
    if power is not None and power.size == 1 and power.item() in (1, 2, 3, 4):
        return functools.reduce(lambda a, b: site.do("Mul", a, b), [x] * int(power.item()))
    return site.do("Pow", x, site.steps.cast(site.operand(1), site.type_at(1), "float32"))


def _clip(site: Site) -> int:
    x = site.operand(0)
    for operand, name, kind in (1, "min", "Max"), (2, "max", "Min"):
        if input_at(site.x.node, operand):
            x = site.do(kind, x, site.operand(operand))
        elif (bound := site.x.attribute(name)) is not None:
            x = site.do(kind, x, float(bound))
    return x


def _batch_norm(site: Site) -> int:
    is_inference = not (site.x.attribute("training_mode") or site.x.node.outputs[1:])
    is_by_channel = len(site.dims) > 1 and all(dims == site.dims[1:2] for dims in site.x.dims[1:])
    expect(is_inference and is_by_channel, "its statistics are not fixed for each channel")
    do, (scale, bias, mean, variance) = site.do, (site.at(n, site.point[1:2]) for n in range(1, 5))
    deviation = do("Sqrt", do("Add", variance, _number(site, "epsilon", 1e-5)))
    return do("Add", do("Mul", do("Sub", site.operand(0), mean), do("Div", scale, deviation)), bias)


def _is_nan(site: Site) -> int:
    x = site.operand(0)
    return site.do("Not", site.do("Equal", x, x, dtype=site.type_at(0)))


def _is_inf(site: Site) -> int:
    x, found = _exact(site, 0), site.steps.constant(False, "bool")
    for name, end in ("detect_positive", math.inf), ("detect_negative", -math.inf):
        if site.x.attribute(name, 1):
            found = site.do("Or", found, site.do("Equal", x, end, dtype=site.type_at(0)))
    return found


def _hard_sigmoid(site: Site, x: int, alpha: float, beta: float) -> int:
    line = site.do("Add", site.do("Mul", x, alpha), beta)
    return site.do("Min", site.do("Max", line, 0.0), 1.0)


def _gelu(site: Site, x: int) -> int:
    do = site.do
    if site.x.attribute("approximate") == "tanh":
        scale = math.sqrt(2 / math.pi)
        inner = do("Add", do("Mul", do("Mul", x, x), 0.044715 * scale), scale)
        gate = do("Tanh", do("Mul", inner, x))
    else:
        gate = do("Erf", do("Mul", x, math.sqrt(0.5)))
    return do("Mul", do("Mul", x, 0.5), do("Add", gate, 1.0))


def _if_negative(site: Site, x: int, then: int) -> int:
    return site.do("Where", site.do("Less", x, 0.0), then, x)


def _elu(site: Site, x: int, alpha: float) -> int:
    below = site.do("Sub", site.do("Exp", x, dtype="float32"), 1.0)
    return _if_negative(site, x, site.do("Mul", below, alpha))


def _number(site: Site, name: str, default: float) -> float:
    return float(site.x.attribute(name, default))


_ACTIVATIONS: dict[str, Callable[[Site, int], int]] = {
    "Reciprocal": lambda s, x: s.do("Div", 1.0, x),
    "LeakyRelu": lambda s, x: _if_negative(s, x, s.do("Mul", x, _number(s, "alpha", 0.01))),
    "PRelu": lambda s, x: _if_negative(s, x, s.do("Mul", x, s.operand(1))),
    "Elu": lambda s, x: _elu(s, x, _number(s, "alpha", 1)),
    "Selu": lambda s, x: s.do(
        "Mul", _elu(s, x, _number(s, "alpha", 1.6732632)), _number(s, "gamma", 1.050701)
    ),
    "HardSigmoid": lambda s, x: _hard_sigmoid(
        s, x, _number(s, "alpha", 0.2), _number(s, "beta", 0.5)
    ),
    "HardSwish": lambda s, x: s.do("Mul", x, _hard_sigmoid(s, x, 1 / 6, 0.5)),
    "Swish": lambda s, x: s.do("Mul", x, s.do("Sigmoid", s.do("Mul", x, _number(s, "alpha", 1)))),
    "Mish": lambda s, x: s.do("Mul", x, s.do("Tanh", s.do("Softplus", x))),
    "Softsign": lambda s, x: s.do("Div", x, s.do("Add", s.do("Abs", x), 1.0)),
    "Gelu": _gelu,
}


def _activation(site: Site) -> int:
    expect(site.dtype in FLOATS, "it is not on floats")
    return _ACTIVATIONS[op(site.x.node)](site, site.operand(0))


_PLAIN = "Add Sub Mul Div Neg Abs Sqrt Exp Log Sin Cos Tanh Erf Sigmoid Softplus Where"
RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in _PLAIN.split()},
    **{
        kind + name: _plain(name)
        for name in ("And", "Or", "Xor", "Not")
        for kind in ("", "Bitwise")
    },
    **{name: _stepwise(name, 0) for name in ("Floor", "Ceil", "Round", "Sign")},
    **{name: _stepwise(name, 0, 1) for name in ("Equal", "Less", "LessOrEqual")},
    **dict.fromkeys(_ACTIVATIONS, _activation),
    "Greater": _stepwise("Less", 1, 0),
    "GreaterOrEqual": _stepwise("LessOrEqual", 1, 0),
    "Min": _folded("Min"),
    "Max": _folded("Max"),
    "Sum": _folded("Add"),
    "Mean": lambda s: s.do("Div", _folded("Add")(s), float(len(s.x.node.inputs))),
    "Relu": lambda s: s.do("Max", s.operand(0), 0.0),
    "Cast": _cast,
    "CastLike": _cast,
    "Mod": _mod,
    "Pow": _pow,
    "Clip": _clip,
    "BatchNormalization": _batch_norm,
    "IsNaN": _is_nan,
    "IsInf": _is_inf,
}
