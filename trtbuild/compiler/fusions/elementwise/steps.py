"""The steps of one part of a chain, each made once, with the arithmetic on its indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.elementwise.indices import Index, Point, flat
from trtbuild.plugins.elementwise.code import MOST_AXES
from trtbuild.plugins.elementwise.operations import FLOATS, INDEX, held_as
from trtbuild.shapes.intervals import Bounds
from trtbuild.shapes.symbolic import Size, exact_quotient, product

_SELECTING = ("Where", "Min", "Max", "Neg", "Abs")


class Draft(NamedTuple):
    """A `Step` whose `detail` is still a size or a tensor. An `Index` is one step here."""

    op: str
    dtype: str
    operands: tuple[int, ...]
    detail: Any = 0


class FinerBoxError(Exception):
    """The lowering must start again, on the box and with the loop that are its arguments."""


class Steps:
    def __init__(self, box: Sequence[Size], loop: Size | None, bounds: Bounds) -> None:
        """Start on the box of the results, and with a further axis if they need such a `loop`."""
        self.box, self.bounds, self._turns = box, bounds, loop
        self.extents = [*box] if loop is None else [*box, loop]
        self.loop = -1 if loop is None else len(box)
        self.drafts: list[Draft] = []
        self._numbers: dict[Draft, int] = {}
        self._extents: dict[int, Size] = {}
        self._divided: dict[int, tuple[int, Size, Index]] = {}
        """For each remainder, its quotient, divisor and dividend."""
        self.axes = tuple(
            self.ranged(self("Axis", INDEX, detail=axis), size)
            for axis, size in enumerate(self.extents)
        )
        self.offset = flat(self.axes[: len(box)], box)
        """Of the point, in a result."""
        self.always = self.constant(True, "bool")

    def __call__(self, op: str, dtype: str, *operands: int, detail: Any = 0) -> int:
        if (draft := Draft(op, dtype, operands, detail)) not in self._numbers:
            self._numbers[draft] = len(self.drafts)
            self.drafts.append(draft)
        return self._numbers[draft]

    def constant(self, number: Any, dtype: str) -> int:
        bits = np.float32(number).view(np.uint32) if dtype in FLOATS else number
        return self("Constant", held_as(dtype), detail=int(bits))

    def size(self, size: Size, dtype: str = INDEX) -> int:
        if isinstance(size, int):
            return self.constant(size, dtype)
        return self.cast(self("Size", INDEX, detail=size), INDEX, dtype)

    def both(self, a: int, b: int) -> int:
        return a if b in (self.always, a) else b if a == self.always else self("And", "bool", a, b)

    def cast(self, step: int, source: str, target: str) -> int:
        step = self.rounded(step, source)
        is_exact = target in (source, held_as(source))
        return step if is_exact else self("Cast", target, step)

    def rounded(self, step: int, dtype: str) -> int:
        """Return a float as its 16-bit type holds it, for an operation that would tell."""
        is_exact = held_as(dtype) == dtype or self._is_rounded(step)
        return step if is_exact else self("Cast", dtype, step)

    def _is_rounded(self, step: int, depth: int = 4) -> bool:
        op, _, operands, _ = self.drafts[step]
        if op in _SELECTING and depth:
            return all(self._is_rounded(each, depth - 1) for each in operands[op == "Where" :])
        return op in ("Load", "Constant", "Cast")

    def ranged(self, step: int, extent: Size) -> Index:
        """Return a step as an index that, wherever it is used, is at least 0 and below `extent`."""
        if extent == 1:
            return Index()
        if self.drafts[step].op != "Axis":
            step = self("Same", INDEX, step, detail=extent)
        self._extents[step] = extent
        return Index(((step, 1),))

    def index(self, index: Index) -> int:
        index = self._whole(index)
        return self("Index", INDEX, *(step for step, _ in index.terms), detail=index)

    def _whole(self, index: Index) -> Index:
        """Put each quotient and remainder that the index only adds up together again."""
        factors = dict(index.terms)
        for step, factor in reversed(index.terms):
            quotient, divisor, dividend = self._divided.get(step, (-1, 0, index))
            if factors.get(quotient) == factor * divisor:
                del factors[step], factors[quotient]
                return self._whole(Index.of(factors.items(), index.offset) + dividend * factor)
        return index

    def _ends(self, index: Index) -> tuple[Size, Size] | None:
        low = high = index.offset
        for step, factor in index.terms:
            if self.bounds.at_most(0, factor):
                high += factor * (self._extents[step] - 1)
            elif self.bounds.at_most(factor, 0):
                low += factor * (self._extents[step] - 1)
            else:
                return None
        return low, high

    def is_below(self, index: Index, bound: Size) -> bool | None:
        """Return whether the index is below the bound, or None if that varies."""
        if ends := self._ends(self._whole(index)):
            if self.bounds.at_most(ends[1] + 1, bound):
                return True
            if self.bounds.at_most(bound, ends[0]):
                return False
        return None

    def below(self, index: Index, bound: Size) -> int:
        if (known := self.is_below(index, bound)) is not None:
            return self.constant(known, "bool")
        return self("Less", INDEX, self.index(index), self.size(bound))

    def divide(self, index: Index, by: Size, quotients: Size) -> tuple[Index, Index]:
        """Return the quotient, which is below `quotients`, and the remainder."""
        if by == 1 or quotients == 1:
            return (index, Index()) if by == 1 else (Index(), index)
        index = self._whole(index)
        shares = [(step, exact_quotient(factor, by)) for step, factor in index.terms]
        whole = exact_quotient(index.offset, by)
        if whole is None:
            whole = (
                index.offset // by if isinstance(by, int) and isinstance(index.offset, int) else 0
            )
        quotient = Index.of(((step, share) for step, share in shares if share is not None), whole)
        rest = index + quotient * -by
        if self.is_below(rest, by) and self.is_below(rest, 0) is False:
            return quotient, rest
        self._refine(rest, by)
        dividend, divisor = self.index(index), self.size(by)
        over = self("Quotient", INDEX, dividend, divisor)
        left = self("Sub", INDEX, dividend, self("Mul", INDEX, over, divisor))
        quotient, rest = self.ranged(over, quotients), self.ranged(left, by)
        self._divided[rest.terms[0][0]] = quotient.terms[0][0], by, index
        return quotient, rest

    def _refine(self, rest: Index, by: Size) -> None:
        """Raise FinerBoxError if an axis of the box runs over a whole number of divisors."""
        for step, factor in rest.terms if len(self.box) + 1 < MOST_AXES else ():
            if (draft := self.drafts[step]).op != "Axis" or draft.detail == self.loop:
                continue
            inner, axis = exact_quotient(by, factor), draft.detail
            outer = exact_quotient(self.box[axis], inner) if inner else None
            if inner and outer and 1 not in (inner, outer) and self.bounds.at_most(0, inner):
                box = [*self.box[:axis], outer, inner, *self.box[axis + 1 :]]
                raise FinerBoxError(box, self._turns)

    def looping(self, turns: Size) -> Index:
        """Return the index of a loop of that many turns, which the results do not have."""
        if self.loop < 0:
            raise FinerBoxError(self.box, turns)
        expect(turns == self._turns, "it needs two loops")
        return self.axes[self.loop]

    def loop_along(self, index: Index) -> None:
        """Make an axis of the results the loop."""
        expect(self.loop < 0 and index.terms and index in self.axes, "its axis cannot be the loop")
        self.loop = self.axes.index(index)

    def unravel(self, index: Index, dims: Sequence[Size]) -> Point:
        point = []
        for axis in reversed(range(len(dims))):
            index, digit = self.divide(index, dims[axis], product(dims[:axis]))
            point.append(digit)
        return tuple(reversed(point))
