"""Attention on queries, keys and values that are projected already."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.contrib.heads import Heads
from trtbuild.compiler.passes.legalise.contrib.parts import (
    expect_known,
    float_type,
    measured,
    microsoft,
    size_of,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


def _operand(heads: Heads, index: int, start: int) -> tuple[ir.Value, int]:
    """Emit q, k or v, whose bias begins at `start`, and return it with its heads' size."""
    place, emit, count = heads.place, heads.emit, heads.place.attribute("num_heads")
    source = max(n for n in range(index + 1) if place.input(n))
    x, size, bias = place.input(source), size_of(place, source), place.input(3)
    assert x is not None
    rank, own = place.rank(x), emit.standing_for([x])
    if rank == 4:  # From a cache, so its bias is in it.
        return x, size
    if rank == 5:  # [B, S, H, 2 or 3, D]
        expect(not bias, "it has both packed inputs and a bias")
        return own("Transpose", own("Gather", x, index - source, axis=3), perm=[0, 2, 1, 3]), size
    if bias:
        whole = place.constant(3)
        end = start + size
        part = emit.slice(bias, 0, start, end) if whole is None else whole[start:end].copy()
        x = measured(place, emit("Add", x, part), "qkv"[index])
    return heads.split(x, count, size // count), size // count


@microsoft("MultiHeadAttention")
def multi_head_attention(place: Place, emit: Emitter) -> Results:
    expect_known(place, 8, "num_heads unidirectional scale mask_filter_value")
    heads, count = Heads(place, emit, float_type(place)), place.attribute("num_heads")
    q, size = _operand(heads, 0, 0)
    new, _ = _operand(heads, 1, count * size)
    v, value_size = _operand(heads, 2, 2 * count * size)
    k, v = (
        emit.standing_for([past, x])("Concat", past, x, axis=2) if past else x
        for past, x in ((place.input(6), new), (place.input(7), v))
    )
    scores = heads.biased(heads.scores(q, k, size), place.input(5))
    scores = heads.padded(scores, place.input(4), q, k)
    if place.attribute("unidirectional"):
        is_cross = place.dims(place.input(1))[1:-1] != place.dims()[1:-1]
        scores = heads.causal(scores, q, k, new if is_cross else None)
    return [heads.mixed(emit("Softmax", scores, axis=3), v, count * value_size), k, v, scores]
