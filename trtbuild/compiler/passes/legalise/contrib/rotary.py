"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.passes.legalise.contrib.parts import (
    expect_known,
    microsoft,
    size_of,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


def rotate(
    emit: Emitter, x: ir.Value, angles: Sequence[ir.Value], width: int, size: int, paired: bool
) -> ir.Value:
    """Turn the first `width` of each head's `size` elements by those cosines and sines.

    `x` has rank 4. With `paired`, neighbours turn together; otherwise the two halves do.
    """
    cuts = (
        [(0, width, 2), (1, width, 2)] if paired else [(0, width // 2, 1), (width // 2, width, 1)]
    )
    emit, (cos, sin) = emit.standing_for([x]), angles
    a, b = (emit("Slice", x, [start], [end], [3], [step]) for start, end, step in cuts)
    parts = [
        emit("Sub", emit("Mul", a, cos), emit("Mul", b, sin)),
        emit("Add", emit("Mul", b, cos), emit("Mul", a, sin)),
    ]
    if paired:
        pairs = emit("Concat", *(emit("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [emit.reshape(pairs, 0, 0, 0, width)]
    parts += [emit.slice(x, 3, width)] if width < size else []
    return emit("Concat", *parts, axis=3) if parts[1:] else parts[0]


@microsoft("RotaryEmbedding")
def rotary_embedding(place: Place, emit: Emitter) -> Results:
    expect_known(place, 4, "interleaved num_heads rotary_embedding_dim scale")
    expect(place.attribute("scale", 1) == 1, "it scales its positions")
    x, positions, *tables = inputs_of(place.node)
    width, is_joined = 2 * size_of(place, 2), place.rank() == 3
    expect(place.attribute("rotary_embedding_dim", 0) in (0, width), "its tables are too wide")
    size = whole = size_of(place, 0)
    if is_joined:
        size = whole // place.attribute("num_heads") if place.attribute("num_heads") else width
        x = emit.standing_for([x]).reshape(x, 0, 0, whole // size, size)
    if place.rank(positions) < 2:  # The first position.
        steps = emit.positions(x, 1 if is_joined else 2)
        positions = emit("Add", emit.reshape(positions, 1, 1), steps)
    positions = emit("Unsqueeze", positions, [2 if is_joined else 1])
    angles = [emit("Gather", table, positions) for table in tables]
    y = rotate(emit, x, angles, width, size, bool(place.attribute("interleaved")))
    return [emit.reshape(y, 0, 0, whole) if is_joined else y]
