"""The GELUs, each with what ONNX Runtime fuses into it."""

from __future__ import annotations

import math

import onnx_ir as ir

from trtbuild.compiler.passes.legalise.contrib.parts import (
    float_type,
    measured,
    microsoft,
    number,
    plus,
    size_of,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


def _biased(place: Place, emit: Emitter, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return measured(place, emit("Add", x, bias), "sum") if bias else x


def _gated(emit: Emitter, x: ir.Value, gate: ir.Value, dtype: ir.DataType) -> ir.Value:
    return emit("Mul", emit("Mul", x, number(0.5, dtype)), emit("Add", gate, number(1, dtype)))


def _by_erf(emit: Emitter, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return _gated(emit, x, emit("Erf", emit("Mul", x, number(math.sqrt(0.5), dtype))), dtype)


def _by_tanh(emit: Emitter, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Emit the approximation. Where the square overflows, the Tanh is still 1 or -1."""
    linear = math.sqrt(2 / math.pi)
    square = emit("Mul", emit("Mul", x, x), number(0.044715 * linear, dtype))
    slope = emit("Add", square, number(linear, dtype))
    return _gated(emit, x, emit("Tanh", emit("Mul", x, slope)), dtype)


@microsoft("Gelu BiasGelu")
def gelu(place: Place, emit: Emitter) -> Results:
    return [_by_erf(emit, _biased(place, emit, place.x, place.input(1)), float_type(place, 0, 1))]


@microsoft("FastGelu")
def fast_gelu(place: Place, emit: Emitter) -> Results:
    return [_by_tanh(emit, _biased(place, emit, place.x, place.input(1)), float_type(place, 0, 1))]


@microsoft("GemmFastGelu")
def gemm_fast_gelu(place: Place, emit: Emitter) -> Results:
    product = measured(place, emit("MatMul", place.x, place.input(1)), "product")
    return [_by_tanh(emit, _biased(place, emit, product, place.input(2)), float_type(place, 0, 1))]


@microsoft("QuickGelu")
def quick_gelu(place: Place, emit: Emitter) -> Results:
    x, alpha = place.x, place.attribute("alpha", 1.702)
    scaled = x if alpha == 1 else emit("Mul", x, number(alpha, float_type(place)))
    return [emit("Mul", x, emit("Sigmoid", scaled))]


@microsoft("BiasSplitGelu")
def bias_split_gelu(place: Place, emit: Emitter) -> Results:
    half = size_of(place, 1) // 2
    both = measured(place, plus(emit, place.x, place.input(1)), "sum")
    gate = _by_erf(emit, emit.slice(both, -1, half), float_type(place, 0, 1))
    return [emit("Mul", emit.slice(both, -1, 0, half), gate)]
