"""One element of a node's result, with what a rule needs to say how it is computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import Dims, Operands
from trtbuild.compiler.fusions.elementwise.indices import Index, Point
from trtbuild.compiler.fusions.elementwise.knowledge import Knowledge
from trtbuild.compiler.fusions.elementwise.steps import Steps
from trtbuild.plugins.elementwise.operations import INDEX, OPERATIONS, TYPES
from trtbuild.shapes.symbolic import Size


def type_of(value: ir.Value | None) -> str:
    name = value.dtype.numpy().name if value and value.dtype else "an unknown type"
    expect(name in TYPES, f"it holds {name}")
    return name


def known(found: Any) -> Any:
    if found is None:
        raise NoMatchError("data decides one of its sizes")
    return found


@dataclass(frozen=True)
class Site:
    steps: Steps
    knowledge: Knowledge
    x: Operands
    output: int
    dims: Dims
    point: Point
    guard: int
    """The step without which the element is not used, and its indices may be anything."""
    evaluate: Callable[[ir.Value, Point, int], int]
    zeros: dict[Size, None]
    """What the rule assumes to be zero, and the operator checks for each call's shapes."""

    @property
    def dtype(self) -> str:
        return type_of(self.x.node.outputs[self.output])

    def type_at(self, operand: int) -> str:
        return type_of(self.x.node.inputs[operand])

    def at(self, operand: int, point: Point, guard: int | None = None) -> int:
        value = known(self.x.node.inputs[operand])
        return self.evaluate(value, point, self.guard if guard is None else guard)

    def operand(self, operand: int) -> int:
        """Return the element of an operand that is broadcast to this one."""
        return self.at(operand, self.broadcast(self.point, self.x.dims[operand], self.dims))

    def broadcast(self, point: Sequence[Index], own: Dims, whole: Dims) -> Point:
        """Return the point in `own` dims that is broadcast to that one in the `whole`."""
        if (lead := len(whole) - len(own)) < 0:
            expect(all(size == 1 for size in own), "an operand has too many axes")
            return (Index(),) * len(own)
        return tuple(map(self._broadcast, point[lead:], own, whole[lead:]))

    def _broadcast(self, index: Index, own: Size, whole: Size) -> Index:
        if own in (1, whole):
            return index if own == whole else Index()
        steps = self.steps
        if steps.bounds(own)[0] > 1:
            self.same(own, whole)
            return index
        self.same((own - whole) * (own - 1), 0)
        return steps.ranged(steps("Min", INDEX, steps.index(index), steps.size(own - 1)), own)

    def same(self, a: Size, b: Size) -> None:
        expect(a == b or not isinstance(a - b, int), "its shapes do not fit together")
        self.zeros.update({} if a == b else {a - b: None})

    def do(self, op: str, *operands: int | float, dtype: str = "") -> int:
        """Return an operation in the node's type, on steps and on floats that stand for numbers."""
        dtype = dtype or self.dtype
        expect(dtype in OPERATIONS[op].types, f"it has no {op} for {dtype}")
        given = (self.steps.constant(x, dtype) if isinstance(x, float) else x for x in operands)
        return self.steps(op, dtype, *given)
