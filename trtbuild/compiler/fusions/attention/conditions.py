"""Follow the values that masks are made of, and prove what they hold for a whole profile.

Two kinds of tensor are recognised, however they are spelt. A `Ramp` is linear in its indices, as
positions and their differences are. A `Choice` has one value where some conditions hold and another
elsewhere. Comparing ramps gives conditions that are known to be bands, such as a causal triangle.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, RESHAPES, Dims, slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import constant, op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import Bounds, maximum, minimum
from trtbuild.shapes.symbolic import Size, product

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Abs": np.abs,
    "Min": np.minimum, "Max": np.maximum, "Log": np.log, "Where": np.where, "Cast": np.asarray,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}  # fmt: skip
_COMPARISONS: dict[str, tuple[int | None, int | None]] = {
    "Equal": (0, 0), "Less": (None, -1), "LessOrEqual": (None, 0), "Greater": (1, None),
    "GreaterOrEqual": (0, None),
}  # fmt: skip
"""The least and the greatest that `a - b` may be."""
_COUNTS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT)
_EXACT = 1 << 24
"""Up to here, each of those types holds every integer."""


class Slope(NamedTuple):
    axis: int
    """Counted from the end, so that broadcasting keeps it."""
    length: Size
    step: int


Slopes = tuple[Slope, ...]


@dataclass(frozen=True)
class Ramp:
    """A tensor that is `start` plus each index times its slope, or the absolute of that."""

    slopes: Slopes
    start: Size
    is_absolute: bool = False


@dataclass(frozen=True)
class Span:
    """The elements at which the sum of each index times its slope is from `low` to `high`."""

    slopes: Slopes
    low: Size | None
    high: Size | None

    def __and__(self, other: Span) -> Span:
        lows, highs = (
            [end for end in ends if end is not None]
            for ends in ((self.low, other.low), (self.high, other.high))
        )
        return Span(
            self.slopes,
            functools.reduce(maximum, lows) if lows else None,
            functools.reduce(minimum, highs) if highs else None,
        )

    def complement(self) -> Span | None:
        if self.low is None and self.high is not None:
            return Span(self.slopes, self.high + 1, None)
        if self.high is None and self.low is not None:
            return Span(self.slopes, None, self.low - 1)
        return None


@dataclass(frozen=True)
class Condition:
    """A test that a tensor's elements equal a number, or with `holds` false, do not."""

    value: ir.Value
    equals: float
    holds: bool = True
    span: Span | None = None
    """Where they equal it, if that is proved."""

    @property
    def where(self) -> Span | None:
        return self.span if self.holds or not self.span else self.span.complement()


@dataclass(frozen=True)
class Choice:
    """A tensor that is `inside` where all its conditions hold, and `outside` elsewhere."""

    conditions: tuple[Condition, ...]
    inside: Any
    outside: Any

    def spellings(self) -> list[Choice]:
        """Return it, and the same with its condition negated if it has just one."""
        if len(self.conditions) != 1:
            return [self]
        negated = replace(self.conditions[0], holds=not self.conditions[0].holds)
        return [self, Choice((negated,), self.outside, self.inside)]


def _everywhere(number: Any) -> Choice:
    return Choice((), number, number)


def _slopes(*slopes: Slope) -> Slopes:
    return tuple(sorted(slope for slope in slopes if slope.step and slope.length != 1))


def _scaled(ramp: Ramp, factor: int) -> Ramp:
    slopes = (slope._replace(step=slope.step * factor) for slope in ramp.slopes)
    return Ramp(_slopes(*slopes), ramp.start * factor)


def _sum(a: Ramp, b: Ramp) -> Ramp | None:
    by_axis = {slope.axis: slope for slope in a.slopes}
    for slope in b.slopes:
        other = by_axis.get(slope.axis, slope._replace(step=0))
        if other.length != slope.length:  # One of them may be broadcast at run time.
            return None
        by_axis[slope.axis] = slope._replace(step=slope.step + other.step)
    return Ramp(_slopes(*by_axis.values()), a.start + b.start)


def is_aligned(old: Dims, new: Dims) -> bool:
    """Return whether the two differ only in leading 1s, and so broadcast alike."""
    return all(a == b for a, b in itertools.zip_longest(old[::-1], new[::-1], fillvalue=1))


class Conditions:
    """What is known of each tensor of a graph."""

    def __init__(self, graph: ir.Graph, sizes: ShapeAnalysis, bounds: Bounds) -> None:
        self._sizes, self._bounds = sizes, bounds
        self._known: dict[ir.Value, Ramp | Choice | None] = {}
        self._repeating: set[ir.Value] = set()
        with np.errstate(all="ignore"):
            for node in graph:
                inputs, result = inputs_of(node), node.outputs[0]
                if result.dtype and all(value in sizes.dims for value in (*inputs, result)):
                    if self._repeats_rows(node):
                        self._repeating.add(result)
                    if result not in sizes.contents and (found := self._follow(node)):
                        self._known[result] = found

    def choice(self, value: ir.Value) -> Choice | None:
        """Return a tensor as a choice of two values, which every boolean one is."""
        found = self._of(value)
        return found if isinstance(found, Choice) else None

    def has_rows(self, value: ir.Value) -> bool:
        """Return whether it may vary along its last axis but one."""
        return self._sizes.dims[value][-2:-1] not in ((), (1,)) and value not in self._repeating

    def _repeats_rows(self, node: ir.Node) -> bool:
        inputs, dims = inputs_of(node), self._sizes.dims
        if op(node) in RESHAPES:
            return (
                inputs[0] in self._repeating and dims[inputs[0]][-2:] == dims[node.outputs[0]][-2:]
            )
        moved = inputs[:1] if op(node) == "Expand" else inputs if op(node) in ELEMENTWISE else []
        return bool(moved) and not any(map(self.has_rows, moved))

    def _of(self, value: ir.Value) -> Ramp | Choice | None:
        if value not in self._known:
            array = self._sizes.contents.get(value) if value.producer() else constant(value)
            with np.errstate(all="ignore"):
                found = None if array is None else self._of_table(value, array)
            if found is None and value.dtype == ir.DataType.BOOL:
                found = Choice((Condition(value, True),), np.True_, np.False_)
            self._known[value] = found
        return self._known[value]

    def _of_table(self, value: ir.Value, array: Array) -> Ramp | Choice | None:
        if array.dtype == object:
            is_size = array.size == 1 and value.dtype in _COUNTS[:2]
            return Ramp((), array.item()) if is_size else None
        if not array.size:
            return None
        first = array.flat[0]
        if (same := array == first).all():
            return _everywhere(first)
        if array.ndim >= 2 and min(array.shape[-2:]) > 1 and (band := _band_in(value, array, same)):
            return band
        return _ramp_in(array) if value.dtype in _COUNTS else None

    def _follow(self, node: ir.Node) -> Ramp | Choice | None:
        kind, inputs, result = op(node), inputs_of(node), node.outputs[0]
        dims = self._sizes.dims[result]
        if kind == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return _everywhere(np.float32(0) if fill is None else fill.numpy().flat[0])
        if kind == "Range":
            start, step = self._ramp(inputs[0]), self._number(inputs[2])
            if start is None or step is None:
                return None
            return self._exact(result, Ramp(_slopes(Slope(-1, dims[0], step)), start.start))
        if kind in RESHAPES | {"Transpose", "Slice", "Expand"}:
            return self._moved(node, found) if (found := self._of(inputs[0])) else None
        if kind == "Trilu":
            return self._triangle(node)
        # Variables first, so that a weight is not read where it meets an activation.
        if kind in _FUNCTIONS and all(map(self._of, sorted(inputs, key=ir.Value.is_initializer))):
            return self._of_choices(node) or self._of_ramps(node)
        return None

    def _number(self, value: ir.Value) -> int | None:
        ramp = self._ramp(value)
        return ramp.start if ramp and not ramp.slopes and isinstance(ramp.start, int) else None

    def _ramp(self, value: ir.Value) -> Ramp | None:
        found = self._of(value)
        if isinstance(found, Choice):
            is_whole = not found.conditions and abs(number := float(found.inside)) <= _EXACT
            return Ramp((), int(number)) if is_whole and number.is_integer() else None
        return found

    def _extremes(self, slopes: Slopes) -> tuple[Size, Size]:
        ends = [(slope.step, slope.step * (slope.length - 1)) for slope in slopes]
        return sum(end for step, end in ends if step < 0), sum(e for step, e in ends if step > 0)

    def _exact(self, value: ir.Value, ramp: Ramp | None) -> Ramp | None:
        """Return the ramp, if the value's type holds all of it."""
        if ramp is None or value.dtype not in _COUNTS:
            return None
        ends = [end for e in self._extremes(ramp.slopes) for end in self._bounds(e + ramp.start)]
        return ramp if max(map(abs, ends)) <= _EXACT else None

    def _of_ramps(self, node: ir.Node) -> Ramp | Choice | None:
        kind, inputs, result = op(node), inputs_of(node), node.outputs[0]
        ramps = [ramp for value in inputs if (ramp := self._ramp(value))]
        if len(ramps) != len(inputs):
            return None
        a, b = ramps[0], ramps[-1]
        if a.is_absolute and kind in _COMPARISONS.keys() - {"Equal"} and not b.slopes:
            low, high = _COMPARISONS[kind]
            reach = b.start + (low - 1 if low is not None else high or 0)
            near = self._within(result, a, -reach, reach, holds=low is None)
            return None if b.is_absolute else near
        if a.is_absolute or b.is_absolute:
            return self._exact(result, a) if kind == "Cast" else None
        if kind in _COMPARISONS:
            gap = _sum(a, _scaled(b, -1))
            return gap and self._within(result, gap, *_COMPARISONS[kind])
        made: Ramp | None = None
        if kind in ("Add", "Sub"):
            made = _sum(a, _scaled(b, 1 if kind == "Add" else -1))
        elif kind in ("Cast", "Neg", "Abs"):
            made = replace(_scaled(a, -1 if kind == "Neg" else 1), is_absolute=kind == "Abs")
        elif kind == "Mul":
            pairs = ((a, self._number(inputs[1])), (b, self._number(inputs[0])))
            made = next((_scaled(ramp, by) for ramp, by in pairs if by is not None), None)
        return self._exact(result, made)

    def _within(
        self,
        value: ir.Value,
        ramp: Ramp,
        low: Size | None,
        high: Size | None,
        *,
        holds: bool = True,
        inside: Any = np.True_,
    ) -> Choice:
        """Return the choice that is `inside` just where the ramp is, or is not, in a range."""
        ends = [None if end is None else end - ramp.start for end in (low, high)]
        if ramp.slopes and ramp.slopes[-1].step < 0:  # So that each span has one spelling.
            ramp, ends = _scaled(ramp, -1), [None if end is None else -end for end in ends[::-1]]
        (low, high), (least, most) = ends, self._extremes(ramp.slopes)
        span = Span(
            ramp.slopes,
            None if low is None or self._bounds.at_most(low, least) else low,
            None if high is None or self._bounds.at_most(most, high) else high,
        )
        values = (inside, inside * False)[:: 1 if holds else -1]
        if span.low is None and span.high is None:
            return _everywhere(values[0])
        return Choice((Condition(value, float(values[0]), span=span),), *values)

    def _triangle(self, node: ir.Node) -> Choice | None:
        (x, *rest), result = inputs_of(node), node.outputs[0]
        given, shift = self.choice(x), self._ramp(rest[0]) if rest else Ramp((), 0)
        if not given or given.conditions or not given.inside or not shift:
            return None
        rows, columns = self._sizes.dims[result][-2:]
        ramp = Ramp(_slopes(Slope(-2, rows, -1), Slope(-1, columns, 1)), -shift.start)
        ends = (0, None) if node.attributes.get_int("upper", 1) else (None, 0)
        found = self._within(result, ramp, *ends, inside=given.inside)
        zero = type(given.inside)(0)  # Not infinity times 0.
        return replace(found, outside=zero) if found.conditions else found

    def _of_choices(self, node: ir.Node) -> Choice | None:
        given = [found for value in inputs_of(node) if (found := self.choice(value))]
        dtype = node.outputs[0].dtype
        is_binary = op(node) not in ("Min", "Max") or len(given) == 2
        if len(given) != len(node.inputs) or not dtype or not is_binary:
            return None
        for choices in itertools.product(*(choice.spellings() for choice in given)):
            groups = list(dict.fromkeys(c.conditions for c in choices if c.conditions))
            results = []
            for holding in itertools.product((True, False), repeat=len(groups)):
                holds = dict(zip(groups, holding, strict=True))
                numbers = [c.inside if holds.get(c.conditions) else c.outside for c in choices]
                results.append(np.asarray(_FUNCTIONS[op(node)](*numbers)).astype(dtype.numpy())[()])
            inside, *others = results
            if any(np.isnan(float(result)) for result in results):
                return None
            if len(set(results)) == 1:
                return _everywhere(inside)
            if len(set(others)) == 1:
                return Choice(tuple(dict.fromkeys(itertools.chain(*groups))), inside, others[0])
        return None

    def _moved(self, node: ir.Node, found: Ramp | Choice) -> Ramp | Choice | None:
        result, dims = node.outputs[0], self._sizes.dims
        keeps = op(node) in RESHAPES and is_aligned(dims[inputs_of(node)[0]], dims[result])
        if keeps or op(node) == "Expand":
            return found
        if isinstance(found, Ramp):
            moved = self._slopes_after(node, found.slopes)
            return moved and replace(found, slopes=moved[0], start=found.start + moved[1])
        if not found.conditions:
            return found
        spans = [span for condition in found.conditions if (span := condition.where)]
        is_band = len(spans) == len(found.conditions) and len({s.slopes for s in spans}) == 1
        span = None
        if is_band and (moved := self._slopes_after(node, spans[0].slopes)):
            whole = functools.reduce(Span.__and__, spans)
            near = self._within(result, Ramp(*moved), whole.low, whole.high)
            if not near.conditions:
                return _everywhere(found.inside)
            span = near.conditions[0].span
        return replace(found, conditions=(Condition(result, float(found.inside), span=span),))

    def _slopes_after(self, node: ir.Node, slopes: Slopes) -> tuple[Slopes, Size] | None:
        """Return the slopes along the axes of a node's result, and what its first element adds."""
        x, new = self._sizes.operands(node), self._sizes.dims[node.outputs[0]]
        assert x is not None
        old, moved, start = x.dims[0], [], list[Size]()
        for slope in slopes:
            axis = len(old) + slope.axis
            if old[axis] != slope.length:
                return None
            if op(node) == "Transpose":
                axes = [list(x.attribute("perm", range(len(old))[::-1])).index(axis)]
            elif op(node) == "Slice":
                axes, first = [axis], self._first_kept(slices(x), axis, old[axis])
                if first is None:
                    return None
                start.append(first * slope.step)
            else:
                place = old[axis], product(old[axis + 1 :])
                axes = [n for n in range(len(new)) if (new[n], product(new[n + 1 :])) == place]
            if not axes:
                return None
            moved.append(Slope(axes[0] - len(new), new[axes[0]], slope.step))
        return _slopes(*moved), sum(start)

    def _first_kept(
        self, cuts: Sequence[tuple[int, Any, Any, Any]] | None, axis: int, length: Size
    ) -> Size | None:
        start, step = next(((cut[1], cut[3]) for cut in cuts or () if cut[0] == axis), (0, 1))
        if cuts is None or start is None or step != 1:
            return None
        first: Size = start + length if self._bounds.at_most(start, -1) else start
        return first if self._bounds.at_most(0, first) else None


def _band_in(value: ir.Value, array: Array, same: Array) -> Choice | None:
    """Return a table as a band, if it has its first element on some diagonals, and one other."""
    matrix, (rows, columns) = same.reshape(-1, *same.shape[-2:])[0], same.shape[-2:]
    kept = np.flatnonzero(np.r_[matrix[:0:-1, 0], matrix[0]]) - (rows - 1)
    if not len(kept) or len(kept) != kept[-1] - kept[0] + 1:
        return None
    if not ((matrix[1:, 1:] == matrix[:-1, :-1]).all() and (same == matrix).all()):
        return None
    if (others := array[~same]).min() != others.max():
        return None
    span = Span(
        (Slope(-2, rows, -1), Slope(-1, columns, 1)),
        None if kept[0] == 1 - rows else int(kept[0]),
        None if kept[-1] == columns - 1 else int(kept[-1]),
    )
    return Choice((Condition(value, float(array.flat[0]), span=span),), array.flat[0], others[0])


def _ramp_in(array: Array) -> Ramp | None:
    start = float(array.flat[0])
    steps = [
        float(array.flat[int(np.prod(array.shape[axis + 1 :]))]) - start if length > 1 else 0.0
        for axis, length in enumerate(array.shape)
    ]
    if not all(number.is_integer() for number in (start, *steps)):
        return None
    indices: Sequence[Array] = np.indices(array.shape, sparse=True)
    expected = start + sum(step * index for step, index in zip(steps, indices, strict=True))
    if not (array == expected).all() or np.abs(array).max() > _EXACT:
        return None
    pairs = enumerate(zip(array.shape, steps, strict=True), -array.ndim)
    return Ramp(_slopes(*(Slope(axis, n, int(step)) for axis, (n, step) in pairs)), int(start))
