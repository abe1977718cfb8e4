"""BERT's embeddings, with their norm and the lengths of the texts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.contrib.parts import measured, microsoft
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


def embed(
    place: Place, emit: Emitter, weights: Sequence[Any], positions: ir.Value | None
) -> Results:
    """Emit it from the tables of words, positions and segments, and the norm's gain and shift."""
    ids, (words, places, segments, *affine) = place.x, weights
    shape = emit("Shape", ids)
    if positions:
        placed = emit("Gather", places, positions)
    else:  # Unlike a Gather, this has a shape that fails for a text that outruns the table.
        placed = emit("Slice", places, [0], emit.slice(shape, 0, 1), [0])
    total = emit("Add", emit("Gather", words, ids), placed)
    if kinds := place.input(1):
        total = emit("Add", total, emit("Gather", segments, kinds))
    epsilon = place.attribute("epsilon", 1e-12)
    y = emit("LayerNormalization", measured(place, total, "sum"), *affine, axis=-1, epsilon=epsilon)
    if mask := place.input(7):
        is_token = emit.cast(emit("Equal", mask, np.int32(1)), ir.DataType.INT32)
        return [y, emit("ReduceSum", is_token, [1], keepdims=0), total]
    return [y, emit("Expand", np.zeros(1, np.int32), emit.slice(shape, 0, 0, 1)), total]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(place: Place, emit: Emitter) -> Results:
    return embed(place, emit, place.node.inputs[2:7], place.input(8))
