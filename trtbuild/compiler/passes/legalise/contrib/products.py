"""Products and convolutions, with the transposes and activations that are fused into them."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.passes.legalise.contrib.parts import (
    attributes,
    channels_first,
    channels_last,
    float_type,
    measured,
    microsoft,
    number,
    plus,
    transposed,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter

WINDOW = "auto_pad dilations group kernel_shape pads strides"


def _activated(place: Place, emit: Emitter, x: ir.Value, *bounds: Any, **given: Any) -> ir.Value:
    if not (kind := place.attribute("activation")):
        return x
    expect(onnx.defs.has(kind, place.opset), f"ONNX has no {kind}")
    schema = onnx.defs.get_schema(kind, place.opset)
    expect(not schema.deprecated, f"ONNX has no {kind}")
    own = {name: value for name, value in given.items() if name in schema.attributes}
    return emit(kind, measured(place, x, "linear"), *bounds, **own)


@microsoft("FusedMatMul TransposeMatMul")
def fused_matmul(place: Place, emit: Emitter) -> Results:
    operands = []
    for value, side in zip(inputs_of(place.node), "AB", strict=True):
        swaps, rolls = (place.attribute(f"{name}{side}") for name in ("trans", "transBatch"))
        order = list(range(place.rank(value))) if swaps or rolls else []
        if rolls:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[-2:][::-1]
        operands.append(transposed(emit, value, order))
    product = emit("MatMul", *operands)
    if (alpha := place.attribute("alpha", 1)) == 1:
        return [product]
    factor = number(alpha, float_type(place, 0, 1))
    return [emit("Mul", measured(place, product, "product"), factor)]


@microsoft("FusedGemm")
def fused_gemm(place: Place, emit: Emitter) -> Results:
    y = emit("Gemm", *inputs_of(place.node), **attributes(place, "alpha beta transA transB"))
    given = attributes(place, "activation_alpha activation_beta activation_gamma")
    return [_activated(place, emit, y, **{n.partition("_")[2]: v for n, v in given.items()})]


@microsoft("FusedConv")
def fused_conv(place: Place, emit: Emitter) -> Results:
    y = emit("Conv", *filter(None, place.node.inputs[:3]), **attributes(place, WINDOW))
    if skip := place.input(3):
        y = plus(emit, measured(place, y, "product"), skip)
    numbers = place.attribute("activation_params", ())
    if place.attribute("activation") == "Clip":
        return [_activated(place, emit, y, *(number(n, float_type(place, 0, 1)) for n in numbers))]
    return [_activated(place, emit, y, **dict(zip(("alpha", "beta"), numbers, strict=False)))]


@microsoft("NhwcConv")
def nhwc_conv(place: Place, emit: Emitter) -> Results:
    x, w, *bias = inputs_of(place.node)
    rank = place.rank(w)
    operands = (channels_first(emit, value, rank) for value in (x, w))
    y = emit("Conv", *operands, *bias, **attributes(place, WINDOW))
    return [channels_last(emit, measured(place, y, "product"), rank)]
