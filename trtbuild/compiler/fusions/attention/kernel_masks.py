"""A block's mask for our operator: flags for a band, a vector for padding, or else a matrix."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.attention.blocks import Block
from trtbuild.compiler.fusions.attention.conditions import Slope, Span
from trtbuild.compiler.fusions.attention.masks import MaskReader, Step, Term, Test
from trtbuild.compiler.fusions.attention.offsets import Offsets, Shared
from trtbuild.shapes.symbolic import Expr

Attributes = dict[str, Any]
_INSIDE_AND_OUTSIDE = np.array([True, False]).reshape(1, 1, 2, 1)


class KernelMask:
    def __init__(self, block: Block, reader: MaskReader, emit: Shared) -> None:
        self._block, self._reader, self._emit = block, reader, emit
        self._rows, self._keys = block.operands[0].dims[2], block.operands[1].dims[2]
        self._of_rank_four = functools.partial(emit.of_rank_four, block.result.dims)
        self._offsets = Offsets(emit, self._of_rank_four, self._instead)
        self._in_flags: set[Test] = set()

    def emit(self) -> tuple[Attributes, list[ir.Value]]:
        """Return the operator's attributes, and the inputs that follow q, k and v."""
        block, steps = self._block, self._block.logits.steps
        if steps and not block.causal and (flags := self._flags()) is not None:
            attributes, inputs = self._bias()
            self._in_flags = {test for step in steps for test in step.tests if self._span(test)}
            if self._needs_padding(flags):
                attributes["padded"], inputs = True, [*inputs, self._offsets.offset(steps)]
            return attributes | flags, inputs
        attributes, inputs = self._matrix() if steps else self._bias()
        return attributes | {"causal": block.causal}, inputs

    def _bias(self) -> tuple[Attributes, list[ir.Value]]:
        if not (biases := self._block.biases):
            return {}, []
        emit = self._emit.emit.standing_for(term.value for term in biases)
        parts = (self._offsets.term(self._ungated(term), emit) for term in biases)
        total = self._emit.once(
            tuple(biases), lambda: functools.reduce(functools.partial(emit, "Add"), parts)
        )
        return {"mask": "bias"}, [total]

    def _ungated(self, term: Term) -> Term:
        """Return a term without the tests under which the scores are replaced anyway."""
        gates = self._block.scores.tests
        return replace(term, tests=tuple(test for test in term.tests if test not in gates))

    def _matrix(self) -> tuple[Attributes, list[ir.Value]]:
        block, (first, *rest) = self._block, self._block.logits.steps
        if first.term and first.term.factor == 1 and not rest and not block.biases:
            return {"mask": "add"}, [self._of_rank_four(first.term.value, first.term.scores)]
        is_replaced = bool(block.scores.tests)
        expect(
            not is_replaced or not (rest or block.biases),
            "it has several masks, and one replaces its scores",
        )
        parts = [self._offsets.offset(block.logits.steps), *map(self._offsets.term, block.biases)]
        total = functools.reduce(functools.partial(self._emit, "Add"), parts)
        return {"mask": "replace" if is_replaced else "add"}, [total]

    def _span(self, test: Test) -> Span | None:
        """Return the diagonals on which a test holds, as bounds on key index less query's."""
        span, wanted = test.condition.where, (Slope(-2, self._rows, -1), Slope(-1, self._keys, 1))
        return span if span and span.slopes == wanted else None

    def _instead(self, test: Test) -> Any:
        return _INSIDE_AND_OUTSIDE if test in self._in_flags else None

    def _flags(self) -> Attributes | None:
        """Return the band's flags, if the mask is at most a band and what varies by key."""
        has_rows, gates, bands = self._reader.conditions.has_rows, self._block.scores.tests, set()
        if not all(map(self._span, gates)):
            return None
        for step in self._block.logits.steps:
            spans = [span for test in step.tests if (span := self._span(test))]
            others = [test.condition.value for test in step.tests if not self._span(test)]
            if any(map(has_rows, [*others, *([step.term.value] if step.term else [])])):
                return None
            if step.term and step.term.value.dtype != ir.DataType.FLOAT:
                return None
            if spans and not (step.swallows or self._replaces_all(step)):
                return None
            bands |= {functools.reduce(Span.__and__, spans)} if spans else set()
        return None if len(bands) > 1 else self._of_band(*bands) if bands else {}

    def _replaces_all(self, step: Step) -> bool:
        return all(set(step.tests) <= set(term.tests) for term in self._block.logits.terms)

    def _of_band(self, band: Span) -> Attributes | None:
        simplified = self._reader.bounds.simplified
        for shift in (0, self._keys - self._rows):
            low, high = (
                None if e is None else simplified(e - shift) for e in (band.low, band.high)
            )
            if (
                isinstance(low, Expr)
                or isinstance(high, Expr)
                or not (low or 0) <= 0 <= (high or 0)
            ):
                continue
            return {
                "causal": high == 0,
                "left_window": -1 if low is None else -low,
                "right_window": high or -1,
                "bottom_right": shift != 0,
            }
        return None

    def _needs_padding(self, flags: Attributes) -> bool:
        """Return whether minus infinity will not do for what is outside the band.

        It is as good as a constant that swallows the scores, if each row has a key in the band.
        """
        steps, at_most = self._block.logits.steps, self._reader.bounds.at_most
        if not flags or not all(s.swallows and self._in_flags.issuperset(s.tests) for s in steps):
            return True
        has_end = flags["bottom_right"] or flags["left_window"] >= 0
        is_hidden = any(step.level == -np.inf for step in steps[-1:])
        return not is_hidden and has_end and not at_most(self._rows, self._keys)
