"""Attention with its projections, as the optimiser writes it for BERT and GPT-2."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.contrib.heads import Heads
from trtbuild.compiler.passes.legalise.contrib.parts import (
    expect_known,
    float_type,
    measured,
    microsoft,
    plus,
    size_of,
)
from trtbuild.compiler.passes.legalise.contrib.rotary import rotate
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter

SETTINGS = "num_heads unidirectional scale mask_filter_value qkv_hidden_sizes"


def attend(
    heads: Heads,
    product: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None,
) -> Results:
    """Emit all that follows the product of the input and the weights."""
    place, emit, count = heads.place, heads.emit, heads.place.attribute("num_heads")
    widths = list(place.attribute("qkv_hidden_sizes") or [size_of(place, 1) // 3] * 3)
    whole = measured(place, plus(emit, product, place.input(2)), "projections")
    parts = emit.standing_for([whole]).many("Split", 3, whole, widths, axis=2)
    q, k, v = (heads.split(x, count, n // count) for x, n in zip(parts, widths, strict=True))
    size = widths[0] // count
    if place.attribute("do_rotary"):
        width = place.attribute("rotary_embedding_dim") or size
        angles = _angles(heads, q, past, width)
        q, k = (rotate(emit, x, angles, width, size, paired=False) for x in (q, k))
    if past:
        cached = emit.standing_for([past, whole])
        k, v = (
            cached("Concat", cached("Gather", past, n), x, axis=2) for n, x in enumerate((k, v))
        )
    scores = heads.padded(heads.biased(heads.scores(q, k, size), bias), mask, q, k)
    if place.attribute("unidirectional"):
        scores = heads.causal(scores, q, k)
    y = heads.mixed(emit("Softmax", scores, axis=3), v, widths[2])
    return [y, emit("Concat", *(emit("Unsqueeze", x, [0]) for x in (k, v)), axis=0)]


def _angles(heads: Heads, q: ir.Value, past: ir.Value | None, width: int) -> list[ir.Value]:
    """Emit GPT-NeoX's cosines and sines."""
    emit = heads.emit
    positions = plus(emit, emit.positions(q, 2), past and emit.length(past, 3))
    column = emit.cast(emit("Unsqueeze", positions, [1]), ir.DataType.FLOAT)
    turns = emit("Mul", column, (10000 ** -(np.arange(0, width, 2) / width)).astype(np.float32))
    return [emit.cast(emit(kind, turns), heads.dtype) for kind in ("Cos", "Sin")]


@microsoft("Attention")
def attention(place: Place, emit: Emitter) -> Results:
    expect_known(place, 6, f"{SETTINGS} do_rotary rotary_embedding_dim")
    heads = Heads(place, emit, float_type(place, 0, 1))
    product = emit("MatMul", place.x, place.input(1))
    return attend(heads, product, place.input(3), place.input(4), place.input(5))
