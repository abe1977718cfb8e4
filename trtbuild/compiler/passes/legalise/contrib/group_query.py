"""Grouped-query attention, whose cache holds a length of its own for each text."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.contrib.heads import Heads
from trtbuild.compiler.passes.legalise.contrib.parts import (
    expect_known,
    float_type,
    microsoft,
    number,
    size_of,
)
from trtbuild.compiler.passes.legalise.contrib.rotary import rotate
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter

_INT64 = ir.DataType.INT64
_SETTINGS = """num_heads kv_num_heads scale softcap do_rotary rotary_interleaved local_window_size
    smooth_softmax causal qk_norm_epsilon qk_output"""


@microsoft("GroupQueryAttention")
def group_query_attention(place: Place, emit: Emitter) -> Results:
    expect_known(place, 12, _SETTINGS)
    expect(place.attribute("causal", 1), "it is not causal")
    expect(not place.uses(3), "its scores are used")
    heads = Heads(place, emit, float_type(place, 0, 3))
    count, groups = place.attribute("num_heads"), place.attribute("kv_num_heads")
    q, k, v, size = _operands(heads, count, groups)

    # All of these broadcast against [B, H, S, T]. A first prompt starts at 0, padded or not.
    new, total = emit.length(q, 2), emit.cast(emit.reshape(place.input(6)), _INT64)
    ends = emit("Add", emit.cast(emit.reshape(place.input(5), -1, 1, 1, 1), _INT64), 1)
    is_later = emit("Less", new, total)
    starts = emit("Where", is_later, emit("Sub", ends, new), 0)
    rows = emit("Add", starts, emit("Unsqueeze", emit.positions(q, 2), [1]))
    room = emit("Max", total, emit.length(past, 2)) if (past := place.input(3)) else total
    keys = emit("Range", 0, room, 1)

    if place.attribute("do_rotary"):
        q, k = _rotated(heads, q, k, rows, is_later, size)
    slots = emit("Unsqueeze", keys, [1])
    present = [
        _appended(heads, place.input(index), x, slots, starts, [1, groups, 1, size])
        for index, x in ((3, k), (4, v))
    ]
    k, v = (_repeated(emit, x, count, groups, size) for x in present)
    scores = heads.scores(q, k, size)
    if cap := place.attribute("softcap"):
        limit = number(cap, heads.dtype)
        scores = emit("Mul", emit("Tanh", emit("Div", scores, limit)), limit)
    if bias := place.input(10):  # It ends with the texts, which may be before the cache does.
        columns = emit("Min", keys, emit("Sub", emit.length(bias, 3), 1))
        scores = heads.biased(scores, emit.standing_for([bias])("Gather", bias, columns, axis=3))
    last = emit("Min", rows, emit("Sub", ends, 1))
    is_seen = emit("LessOrEqual", keys, last)
    if (window := place.attribute("local_window_size", -1)) >= 0:
        is_seen = emit("And", is_seen, emit("Greater", keys, emit("Sub", rows, window)))
    y = heads.mixed(_weights(heads, heads.hidden(scores, is_seen)), v, count * size)
    if window >= 0:  # Padding that is a whole window past its text sees nothing.
        sees = emit("Squeeze", emit("Greater", last, emit("Sub", rows, window)), [1])
        y = emit("Where", sees, y, number(0, heads.dtype))
    return [y, *present]


def _operands(heads: Heads, count: int, groups: int) -> tuple[ir.Value, ir.Value, ir.Value, int]:
    place, counts = heads.place, (count, groups, groups)
    parts = [value for value in place.node.inputs[:3] if value]
    size = size_of(place, 0) // (count if parts[1:] else sum(counts))
    if not parts[1:]:
        widths = [n * size for n in counts]
        parts = [*heads.emit.standing_for(parts).many("Split", 3, place.x, widths, axis=2)]
    q, k, v = (heads.split(x, n, size) for x, n in zip(parts, counts, strict=True))
    return q, k, v, size


def _rotated(
    heads: Heads, q: ir.Value, k: ir.Value, rows: ir.Value, is_later: ir.Value, size: int
) -> list[ir.Value]:
    place, emit = heads.place, heads.emit
    positions = emit("Squeeze", rows, [3])
    if given := place.input(9):  # A first prompt counts on from the first of them.
        counted = emit("Add", positions, emit("Gather", emit.reshape(given, -1), 0))
        positions = emit("Where", is_later, emit("Unsqueeze", given, [1]), counted)
    angles = [emit("Gather", place.input(index), positions) for index in (7, 8)]
    width, paired = 2 * size_of(place, 7), bool(place.attribute("rotary_interleaved"))
    return [rotate(emit, x, angles, width, size, paired) for x in (q, k)]


def _appended(
    heads: Heads,
    past: ir.Value | None,
    new: ir.Value,
    slots: ir.Value,
    starts: ir.Value,
    shape: list[int],
) -> ir.Value:
    """Emit the cache: each text's past up to its start, then what is new, and then zeros."""
    emit, own = heads.emit, heads.emit.standing_for(filter(None, [past, new]))
    index = offset = emit("Sub", slots, starts)
    is_filled, source = emit("Less", offset, emit.length(new, 2)), new
    if past:
        source = own("Concat", past, new, axis=2)
        later = emit("Add", offset, emit.length(past, 2))
        index = emit("Where", emit("Less", slots, starts), slots, later)
    index = emit("Expand", emit("Where", is_filled, index, 0), shape)
    taken = own("GatherElements", source, index, axis=2)
    return own("Where", is_filled, taken, number(0, heads.dtype))


def _repeated(emit: Emitter, x: ir.Value, count: int, groups: int, size: int) -> ir.Value:
    if count == groups:
        return x
    emit = emit.standing_for([x])
    copies = emit("Expand", emit("Unsqueeze", x, [2]), [1, 1, count // groups, 1, 1])
    return emit.reshape(copies, 0, count, -1, size)


def _weights(heads: Heads, scores: ir.Value) -> ir.Value:
    """Emit the Softmax. A sink is one more score, which has no value."""
    place, emit = heads.place, heads.emit
    if not (sinks := place.input(11)) and place.attribute("smooth_softmax") != 1:
        return emit("Softmax", scores, axis=3)
    sink = emit.reshape(sinks, -1, 1, 1) if sinks else number(np.zeros(1), heads.dtype)
    shape = emit("Concat", emit.slice(emit("Shape", scores), 0, 0, 3), [1], axis=0)
    both = emit("Concat", scores, emit("Expand", sink, shape), axis=3)
    return emit.slice(emit("Softmax", both, axis=3), 3, 0, -1)
