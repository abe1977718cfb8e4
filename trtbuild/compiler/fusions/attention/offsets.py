"""Nodes that compute a mask. Blocks with the same mask share them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.compiler.fusions.attention.conditions import Conditions
from trtbuild.compiler.fusions.attention.masks import Step, Term, Test
from trtbuild.compiler.fusions.attention.reshaping import Reshaper
from trtbuild.compiler.precision.marks import pin
from trtbuild.model.emit import Emitter

Place = Callable[[ir.Value, Dims], ir.Value]
"""Lays a tensor out for its reader, given the dims of the scores that it was broadcast against."""


class Shared:
    """An emitter that makes each node once. Its anchors must come in the order of the graph."""

    def __init__(self, reshaper: Reshaper, conditions: Conditions) -> None:
        self.reshaper, self._conditions = reshaper, conditions
        self._made: dict[object, ir.Value] = {}
        self.emit: Emitter

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Emit a node, whose result stays in FP32 if it is a float."""
        parts = (x if isinstance(x, ir.Value) else repr(x) for x in inputs)
        key = op_type, *parts, repr(attributes)
        if key not in self._made:
            self._made[key] = pin(self.emit(op_type, *inputs, **attributes))
        return self._made[key]

    def once(self, key: object, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def of_rank_four(self, result: Dims, value: ir.Value, scores: Dims) -> ir.Value:
        """Lay a tensor out for [B, H, queries, keys], in a block whose result has those dims."""
        return self.once((value, scores), lambda: self._reshaped(result, value, scores))

    def _reshaped(self, result: Dims, value: ir.Value, scores: Dims) -> ir.Value:
        own, emit = self.reshaper.dims[value], self.emit.standing_for([value])
        expect(len(own) <= len(scores), "a mask is larger than its scores")
        if own[-2:-1] not in ((), (1,)) and not self._conditions.has_rows(value):
            value, own = emit.slice(value, -2, 0, 1), (*own[:-2], 1, own[-1])
        *lead, rows, keys = (1,) * (len(scores) - len(own)) + own
        if all(dim == 1 for dim in lead):
            lead = [1, 1]
        elif scores[-3] == result[1] and all(dim == 1 for dim in lead[:-1]):
            lead = [1, lead[-1]]
        elif len(lead) != 2:  # The scores have their batch and heads in other axes.
            if tuple(lead) != scores[:-2]:
                value = emit("Expand", value, self.reshaper.shape(self.emit, (*scores[:-2], 1, 1)))
            own, lead = (), list(result[:2])
        return self.reshaper.reshape(self.emit, value, own, (*lead, rows, keys))


class Offsets:
    def __init__(
        self, emit: Shared, place: Place, instead: Callable[[Test], Any] = lambda test: None
    ) -> None:
        """Take the means to emit offsets. `instead` may give a constant for a test."""
        self._emit, self._place, self._instead = emit, place, instead

    def holds(self, tests: Sequence[Test]) -> ir.Value:
        every = functools.partial(self._emit, "And")
        found: ir.Value = functools.reduce(every, map(self._test, tests))
        return found

    def _test(self, test: Test) -> Any:
        if (given := self._instead(test)) is not None:
            return given
        condition = test.condition
        value, holds = self._place(condition.value, test.scores), condition.holds
        assert condition.value.dtype is not None
        if condition.value.dtype == ir.DataType.BOOL:
            holds = holds == bool(condition.equals)
        else:
            number = np.array(condition.equals).astype(condition.value.dtype.numpy())
            value = self._emit("Equal", value, number)
        return value if holds else self._emit("Not", value)

    def term(self, term: Term, emit: Callable[..., ir.Value] | None = None) -> ir.Value:
        """Emit a term in FP32, or with another `emit`, in what the precision rules choose."""
        emit, value = emit or self._emit, self._place(term.value, term.scores)
        if term.value.dtype != ir.DataType.FLOAT:
            value = emit("Cast", value, to=int(ir.DataType.FLOAT))
        if term.factor != 1:
            value = emit("Mul", value, np.float32(term.factor))
        return emit("Where", self.holds(term.tests), value, np.float32(0)) if term.tests else value

    def offset(self, steps: Sequence[Step]) -> ir.Value:
        """Return what the steps make of 0, in FP32."""
        emit, zero = self._emit, np.float32(0)
        total: Any = zero
        for step in steps:
            level = np.float32(step.level)
            if step.kind == "floor":
                total = emit("Max", total, level)
            elif step.kind == "fill":
                total = emit("Where", self.holds(step.tests), total, level)
            else:
                part = (
                    self.term(step.term)
                    if step.term
                    else emit("Where", self.holds(step.tests), zero, level)
                )
                total = part if total is zero else emit("Add", total, part)
        assert isinstance(total, ir.Value)
        return total
