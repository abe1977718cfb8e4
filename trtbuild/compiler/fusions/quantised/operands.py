"""Read a product's operands from its QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of, source
from trtbuild.compiler.passes.legalise.quantised.qdq import level_type
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.levels import LEVELS, as_floats, quantised
from trtbuild.shapes.feeds import Array

_QUANTISE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
_DEQUANTISE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_SHIFTED = {("int8", -128): ("uint8", 0), ("uint8", 128): ("int8", 0)}
"""The same numbers, in the type that needs no zero point."""


@dataclass(frozen=True)
class Rounded:
    """A tensor that stands for `scale * (levels - zero_point)`."""

    source: ir.Value
    levels: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Weights:
    levels: Array
    """With the result's channels first."""
    scales: Array


def is_dequantised(value: ir.Value | None) -> bool:
    return value is not None and op(value.producer()) in _DEQUANTISE


def _settings(node: ir.Node) -> tuple[str, Array, Array]:
    """Return the type of its levels, its scales and its zero points."""
    dtype, scales, given = level_type(node), constant(node.inputs[1]), input_at(node, 2)
    zeros = constant(given) if given else np.zeros(1, np.float32)
    if dtype is None or scales is None or zeros is None:
        raise NoMatchError("its scales are not constant")
    expect(not node.attributes.get_int("block_size", 0), "its scales are by block")
    expect(node.attributes.get_int("saturate", 1), "its rounding does not saturate")
    expect(((scales > 0) & np.isfinite(scales)).all(), "its scales are not all positive")
    return dtype.numpy().name, scales.astype(np.float32).ravel(), as_floats(zeros).ravel()


def rounded(value: ir.Value | None) -> Rounded:
    """Return what a pair of QuantizeLinear and DequantizeLinear makes it of."""
    back = value.producer() if value and is_dequantised(value) else None
    if not back or not (forth := inputs_of(back)[0].producer()) or op(forth) not in _QUANTISE:
        raise NoMatchError("its input is not quantised just before it")
    (name, scale, zero), (_, own_scale, own_zero) = _settings(forth), _settings(back)
    expect(name in LEVELS, f"its input is in {name}")
    expect(scale.size == own_scale.size == 1, "its input has more than one scale")
    expect(scale == own_scale and zero == own_zero, "its input is dequantised by another scale")
    expect(LEVELS[name].kind in "iu" or not zero.any(), "its FP8 input has a zero point")
    name, zero_point = _SHIFTED.get((name, int(zero[0])), (name, int(zero[0])))
    return Rounded(inputs_of(forth)[0], name, float(scale[0]), zero_point)


def _spread(node: ir.Node, vector: Array, rank: int) -> Array:
    axis = node.attributes.get_int("axis", 1) % rank
    return vector.reshape(-1, *[1] * (rank - 1 - axis)) if vector.size > 1 else vector


def _steps(node: ir.Node) -> tuple[str, Array, Array]:
    """Return a constant DequantizeLinear's type, its levels less their zero points, and scales."""
    name, scales, zeros = _settings(node)
    given, forth = constant(node.inputs[0]), inputs_of(node)[0].producer()
    if given is None and forth and op(forth) in _QUANTISE and name in LEVELS:
        _, own_scales, own_zeros = _settings(forth)
        if (floats := constant(forth.inputs[0])) is not None and floats.ndim:
            steps = floats.astype(np.float32) / _spread(forth, own_scales, floats.ndim)
            steps = np.rint(steps) if LEVELS[name].kind in "iu" else steps
            given = quantised(steps + _spread(forth, own_zeros, floats.ndim), name)
    if given is None or not given.ndim:
        raise NoMatchError("its weights are not constant")
    steps = as_floats(given) - _spread(node, zeros, given.ndim) if zeros.any() else given
    return name, steps, np.broadcast_to(_spread(node, scales, given.ndim), given.shape)


def weights_maker(node: ir.Node) -> ir.Node | None:
    """Return the DequantizeLinear that makes a product's weights, or their transpose."""
    found = inputs_of(node)[1]
    if (maker := found.producer()) and op(maker) == "Transpose":
        found = inputs_of(maker)[0]
    if not (is_dequantised(found) and (maker := found.producer())):
        return None
    return None if constant(source(maker.inputs[0], _QUANTISE)) is None else maker


def has_results_first(node: ir.Node) -> bool:
    """Return whether the first axis of a product's weights is that of its result's channels."""
    return op(node) == "Conv" or bool(node.attributes.get_int("transB", 0))


def weights_of(node: ir.Node) -> Weights:
    maker, last = weights_maker(node), inputs_of(node)[1].producer()
    assert maker is not None and last is not None
    name, steps, scales = _steps(maker)
    expect(name in LEVELS, f"its weights are in {name}")
    if last is not maker:
        order = last.attributes.get_ints("perm") or range(steps.ndim)[::-1]
        steps, scales = steps.transpose(order), scales.transpose(order)
    if not has_results_first(node):
        steps, scales = steps.T, scales.T
    is_by_result = not any(
        s and n > 1 for s, n in zip(scales.strides[1:], scales.shape[1:], strict=True)
    )
    expect(steps.size and is_by_result, "its weights' scales are not by channel of its result")
    if steps.dtype.name not in ("int8", "float8_e4m3fn"):
        is_held = LEVELS[name].kind in "iu" and steps.min() >= -128 and steps.max() <= 127
        expect(is_held, "its weights, less their zero points, do not fit in INT8")
        steps = steps.astype(np.int8)
    return Weights(steps, np.asarray(scales.T[(0,) * (steps.ndim - 1)], np.float64))


def bias_of(node: ir.Node, width: int) -> Array:
    """Return the product's own bias, for each channel."""
    given = input_at(node, 2)
    bias = constant(given) if given else np.zeros(1)
    if given and is_dequantised(given) and (maker := given.producer()):
        _, steps, scales = _steps(maker)
        bias = as_floats(steps) * scales
    if bias is None or bias.size not in (1, width) or bias.size != (bias.shape or (1,))[-1]:
        raise NoMatchError("its bias is not one constant for each channel")
    return np.broadcast_to(bias.astype(np.float64).ravel(), width)
