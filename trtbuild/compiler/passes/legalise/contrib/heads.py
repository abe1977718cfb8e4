"""The steps that all of ONNX Runtime's attention operators have, as our fusion reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.contrib.parts import measured, number
from trtbuild.compiler.passes.legalise.rewrite import Place
from trtbuild.compiler.precision.marks import FP16_FILL
from trtbuild.model.emit import Emitter


@dataclass(frozen=True)
class Heads:
    """An emitter of those steps. Queries, keys and values are [B, H, S, D]."""

    place: Place
    emit: Emitter
    dtype: ir.DataType

    def split(self, x: ir.Value, heads: int, size: int) -> ir.Value:
        emit = self.emit.standing_for([x])
        return emit("Transpose", emit.reshape(x, 0, 0, heads, size), perm=[0, 2, 1, 3])

    def scores(self, q: ir.Value, k: ir.Value, size: int) -> ir.Value:
        emit, scale = self.emit, self.place.attribute("scale") or size**-0.5
        if scale != 1:  # Before the product, which is then no larger than the scores.
            q = emit.standing_for([q])("Mul", q, number(scale, self.dtype))
        k = emit.standing_for([k])("Transpose", k, perm=[0, 1, 3, 2])
        return measured(self.place, emit("MatMul", q, k), "scores")

    def biased(self, scores: ir.Value, bias: ir.Value | None) -> ir.Value:
        return measured(self.place, self.emit("Add", scores, bias), "biased") if bias else scores

    def padded(self, scores: ir.Value, mask: ir.Value | None, q: ir.Value, k: ir.Value) -> ir.Value:
        """Lower the scores of the keys that a mask, or a list of lengths, calls padding."""
        if mask is None:
            return scores
        emit, rank = self.emit, len(self.place.dims(mask))
        if rank == 4:  # Megatron's, which has room for the longest text.
            end = emit.reshape(emit.length(k, 2), 1)
            starts = emit("Concat", emit("Sub", end, emit.length(q, 2)), [0], axis=0)
            mask = emit("Slice", mask, starts, emit("Concat", end, end, axis=0), [2, 3])
        if rank == 1:
            is_token = self._between_ends(emit.cast(mask, ir.DataType.INT64), k)
        else:
            is_token = emit("Greater", mask, np.int32(0))
        if rank < 4:
            is_token = emit("Unsqueeze", is_token, [1] if rank == 3 else [1, 2])
        floor = FP16_FILL if self.dtype == ir.DataType.FLOAT16 else float(self.dtype.min)
        level = max(self.place.attribute("mask_filter_value", -10000.0), floor)
        offset = emit("Where", is_token, number(0, self.dtype), number(level, self.dtype))
        return emit("Add", scores, offset)

    def _between_ends(self, ends: ir.Value, k: ir.Value) -> ir.Value:
        """Emit where the tokens are. A list of twice the batch has ends, and then starts."""
        emit = self.emit
        batch, keys = emit.length(k, 0), emit.positions(k, 2)
        rows = emit("Unsqueeze", emit.positions(k, 0), [1])
        is_twice = emit("Equal", emit.length(ends, 0), emit("Add", batch, batch))
        twice = emit.cast(is_twice, ir.DataType.INT64)
        later = emit("Gather", ends, emit("Add", rows, emit("Mul", batch, twice)))
        is_early = emit("Less", keys, emit("Mul", later, twice))
        return emit("And", emit("Less", keys, emit("Gather", ends, rows)), emit("Not", is_early))

    def causal(
        self, scores: ir.Value, q: ir.Value, k: ir.Value, new: ir.Value | None = None
    ) -> ir.Value:
        """Hide the keys after each query.

        `new` is the keys after the past, if they may outnumber the queries. The first query is then
        at the first of them, and the last sees them all, as in ONNX Runtime.
        """
        emit = self.emit
        rows, total = emit("Unsqueeze", emit.positions(q, 2), [1]), emit.length(k, 2)
        last = emit("Add", rows, emit("Sub", total, emit.length(new or q, 2)))
        if new:
            last = emit("Where", emit("Less", emit("Add", rows, 1), emit.length(q, 2)), last, total)
        return self.hidden(scores, emit("LessOrEqual", emit.positions(k, 2), last))

    def hidden(self, scores: ir.Value, is_seen: ir.Value) -> ir.Value:
        return self.emit("Where", is_seen, scores, number(self.dtype.min, self.dtype))

    def mixed(self, weights: ir.Value, v: ir.Value, width: int) -> ir.Value:
        """Emit the weighted sums of the values, as [B, S, width]."""
        emit = self.emit.standing_for(self.place.node.outputs[:1])
        joined = emit("Transpose", emit("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.emit.reshape(joined, 0, 0, width)
