"""Turn lowered parts into a chain's code, with as few axes and steps as will do."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.fusions.elementwise.indices import Index
from trtbuild.compiler.fusions.elementwise.knowledge import Knowledge
from trtbuild.compiler.fusions.elementwise.lowering import Lowering
from trtbuild.compiler.fusions.elementwise.site import type_of
from trtbuild.compiler.fusions.elementwise.steps import Draft, Steps
from trtbuild.plugins.elementwise.chain import Chain
from trtbuild.plugins.elementwise.code import Code, Declared, Part, Polynomial, Step, values_in
from trtbuild.plugins.elementwise.operations import FLOATS, INDEX
from trtbuild.shapes.symbolic import Expr, Size, product

T = TypeVar("T")


def _number(numbers: dict[T, int], key: T) -> int:
    return numbers.setdefault(key, len(numbers))


class Encoder:
    """The code of one kernel, to which parts are added."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self.inputs: dict[ir.Value, int] = {}
        self.outputs: list[ir.Value] = []
        self.parts: list[Part] = []
        self._atoms: dict[Expr, int] = {}
        self._sizes: dict[Polynomial, int] = {}
        self._zeros: dict[Polynomial, int] = {}

    @property
    def values(self) -> list[Size]:
        """What the shape input holds."""
        return [atom - self._least(atom) for atom in self._atoms]

    def _least(self, atom: Expr) -> int:
        """Return the shift that keeps a value from being negative, so that it can be a dim."""
        least = min(self._knowledge.bounds(atom)[0], 0)
        expect(least > -(2**30), f"{atom} has no lower bound")
        return least

    def _polynomial(self, size: Size) -> Polynomial:
        if isinstance(size, int):
            return ((size,),)
        terms = Counter[tuple[int, ...]]()
        for factor, *atoms in size.args if size.op == "sum" else [(1, size)]:
            partial: list[tuple[int, tuple[int, ...]]] = [(factor, ())]
            for atom in atoms:
                value, least = _number(self._atoms, atom), self._least(atom)
                partial = [t for f, vs in partial for t in ((f, (*vs, value)), (f * least, vs))]
            for each, values in partial:
                terms[tuple(sorted(values))] += each
        return tuple((factor, *values) for values, factor in sorted(terms.items()) if factor)

    def _declared(self, value: ir.Value) -> Declared:
        dims = self._knowledge.sizes.dims[value]
        return Declared(type_of(value), tuple(map(self._polynomial, dims)))

    def add(self, lowering: Lowering, roots: Sequence[ir.Value]) -> None:
        """Add the part that stores those of a lowering's roots."""
        for zero in lowering.zeros:
            _number(self._zeros, self._polynomial(zero))
        if 0 in lowering.steps.box:
            self.outputs += roots
            return
        drafts = lowering.steps.drafts
        results = [_unrounded(drafts, lowering.results[root], type_of(root)) for root in roots]
        live = _live(drafts, results)
        axes = _merged(lowering.steps, [drafts[n].detail for n in live if drafts[n].op == "Index"])
        steps, places = dict[Step, int](), dict[int, int]()

        def step(op: str, dtype: str, *operands: int, number: int = 0) -> int:
            return _number(steps, Step(op, dtype, operands, number))

        def size(given: Size) -> int:
            if isinstance(given, int):
                return step("Constant", INDEX, number=given)
            return step("Size", INDEX, number=_number(self._sizes, self._polynomial(given)))

        def total(index: Index) -> int:
            parts = [
                places[term] if factor == 1 else step("Mul", INDEX, places[term], size(factor))
                for term, factor in index.terms
                if term in places
            ]
            parts += [size(index.offset)] if index.offset != 0 or not parts else []
            return functools.reduce(lambda a, b: step("Add", INDEX, a, b), parts)

        for place in live:
            op, dtype, operands, detail = drafts[place]
            if op == "Axis" and detail in axes:
                places[place] = step(op, dtype, number=[*axes].index(detail))
            elif op in ("Index", "Size"):
                places[place] = total(detail) if op == "Index" else size(detail)
            elif op == "Same":
                places[place] = places[operands[0]]
            elif op != "Axis":
                number = _number(self.inputs, detail) if op == "Load" else detail
                places[place] = step(op, dtype, *map(places.__getitem__, operands), number=number)
        stores = enumerate(map(places.__getitem__, results), len(self.outputs))
        self.outputs += roots
        extents, usual = (
            (*map(self._polynomial, axes.values()),),
            self._knowledge.usual(axes.values()),
        )
        loop = lowering.steps.loop
        looping = (
            ([*axes].index(loop), loop < len(lowering.steps.box)) if loop >= 0 else (-1, False)
        )
        self.parts.append(Part(extents, (*steps,), (*stores,), usual, *looping))

    def operator(self) -> Chain:
        """Return it, with an empty output for each value that no other tensor has as a dim."""
        inputs, outputs = (tuple(map(self._declared, side)) for side in (self.inputs, self.outputs))
        code = Code(inputs, outputs, (*self.parts,), (*self._sizes,), (*self._zeros,))
        lacking = sorted(values_in(code.launch_sizes) - code.places().keys())
        carriers = (Declared(INDEX, (((0,),), ((1, value),))) for value in lacking)
        try:
            return Chain(code._replace(outputs=(*outputs, *carriers)).text())
        except ValueError as why:
            raise NoMatchError(str(why)) from why


def _unrounded(drafts: Sequence[Draft], step: int, dtype: str) -> int:
    """Return the step before a last Cast between floats, as the store rounds alike."""
    op, own, operands, _ = drafts[step]
    if op == "Cast" and own == dtype and dtype in FLOATS:
        before = drafts[operands[0]]
        return operands[0] if Step(before.op, before.dtype).result == "float32" else step
    return step


def _live(drafts: Sequence[Draft], results: Sequence[int]) -> list[int]:
    found = {*results, *(n for n, draft in enumerate(drafts) if draft.op == "Check")}
    for place in reversed(range(len(drafts))):
        found.update(drafts[place].operands if place in found else ())
    return sorted(found)


def _merged(steps: Steps, indices: Sequence[Index]) -> dict[int, Size]:
    """Return the axes that are left, and their extents, once each takes in those that it can.

    An axis takes in the one before it if every index goes through the two as through one.
    """
    box, factors = steps.extents, [dict(index.terms) for index in indices]
    numbers = [axis.terms[0][0] if axis.terms else -1 for axis in steps.axes]
    axes, first = dict[int, Size](), 0
    for axis, number in enumerate(numbers):
        is_joined = (
            axis + 1 < len(box)
            and steps.loop not in (axis, axis + 1)
            and all(
                each.get(number, 0) == each.get(numbers[axis + 1], 0) * box[axis + 1]
                for each in factors
            )
        )
        if not is_joined:
            axes[axis], first = product(box[first : axis + 1]), axis + 1
    return axes
