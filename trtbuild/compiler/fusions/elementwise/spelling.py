"""Spell sizes as ONNX nodes that read only the tensors which the sizes' symbols come from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.emit import Emitter
from trtbuild.shapes.symbolic import Expr, Number

_OPERATORS = {
    "min": "Min", "max": "Max", "fadd": "Add", "fsub": "Sub", "fmul": "Mul", "fdiv": "Div",
    "fmin": "Min", "fmax": "Max", "floor": "Floor", "ceil": "Ceil", "round": "Round",
}  # fmt: skip
_INT64, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT


class Speller:
    """A maker of nodes from which the shape analysis gets the same expressions again."""

    def __init__(self, emit: Emitter, sizes: ShapeAnalysis) -> None:
        self._emit, self._origins = emit, sizes.origins
        self._made: dict[object, ir.Value] = {}

    def vector(self, sizes: Sequence[Number]) -> ir.Value:
        if (key := tuple(sizes)) not in self._made:
            self._made[key] = (
                self._node("Concat", *map(self._number, sizes), axis=0)
                if any(isinstance(size, Expr) for size in sizes)
                else self._emit.value(np.array(sizes, np.int64))
            )
        return self._made[key]

    def _node(self, kind: str, *inputs: Any, gives: Any = _INT64, **attributes: Any) -> ir.Value:
        result = self._emit(kind, *inputs, **attributes)
        result.dtype = gives
        return result

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        return self._emit.cast(value, to)

    def _number(self, number: Number) -> ir.Value:
        """Return it as a vector of one element."""
        if (key := (type(number), number, None)) not in self._made:
            dtype = np.float32 if isinstance(number, float) else np.int64
            self._made[key] = (
                self._expression(number)
                if isinstance(number, Expr)
                else self._emit.value(np.array([number], dtype))
            )
        return self._made[key]

    def _fold(self, kind: str, parts: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(lambda a, b: self._node(kind, a, b), parts)

    def _expression(self, expr: Expr) -> ir.Value:
        node = self._node
        if expr.op == "dim":
            return node("Gather", node("Shape", self._origins[expr]), [expr.args[1]])
        if expr.op == "value":
            return node(
                "Gather",
                node("Reshape", self._cast(self._origins[expr], _INT64), [-1]),
                [expr.args[1]],
            )
        if expr.op == "sum":
            terms = [term[len(term) > 1 and term[0] == 1 :] for term in expr.args]
            return self._fold("Add", [self._fold("Mul", [*map(self._number, t)]) for t in terms])
        given = [*map(self._number, expr.args)]
        match expr.op, given:
            case "floordiv", [a, b]:  # Div rounds towards zero.
                return node("Div", node("Sub", a, node("Mod", a, b)), b)
            case "less" | "equal", _:
                return self._cast(node(expr.op.title(), *given, gives=ir.DataType.BOOL), _INT64)
            case "where", [condition, a, b]:
                return node("Where", self._cast(condition, ir.DataType.BOOL), a, b)
            case "broadcast", [a, b]:
                filled = node("ConstantOfShape", a, gives=_FLOAT)
                return node("Shape", node("Expand", filled, b, gives=_FLOAT))
            case "integer" | "real", [a]:
                return self._cast(a, _FLOAT if expr.op == "real" else _INT64)
        kind = _INT64 if expr.op in ("min", "max") else _FLOAT
        return node(_OPERATORS[expr.op], *(self._cast(x, kind) for x in given), gives=kind)
