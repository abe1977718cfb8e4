"""The canonical form of what a Softmax is given: ordinary terms, and the steps of a mask.

However it is spelt, that input is a sum of terms of ordinary size, such as scores and position
biases, plus an offset. The offset starts at 0, and each step of the mask changes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of, is_lossy_cast, scaling
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Dims
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.attention.conditions import Condition, Conditions, is_aligned
from trtbuild.compiler.precision.structure import MOVES
from trtbuild.model.structure import constant, op
from trtbuild.plugins.attention.attention import SWALLOWS
from trtbuild.shapes.intervals import Bounds

_LARGE = 1000
"""From here, a constant that is added to a score rounds away too much of it in FP16."""
_CARRIERS = MOVES | {
    "Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Sum", "Clip", "Where", "Cast", "Trilu", "Pad",
    "ScatterND", "ScatterElements",
}  # fmt: skip
_LOWEST = float(np.finfo(np.float32).min)
_MOST_STEPS = 4
_DEPTH = 64


@dataclass(frozen=True)
class Test:
    condition: Condition
    scores: Dims
    """The dims of the scores against which it is broadcast."""


@dataclass(frozen=True)
class Term:
    """A term, `factor * value`, which is broadcast against `scores` where its tests hold."""

    value: ir.Value
    scores: Dims
    factor: float = 1.0
    tests: tuple[Test, ...] = ()


@dataclass(frozen=True)
class Step:
    """One step of a mask: `add` adds a term, and `floor` raises the offset to `level`.

    Where not all of the tests hold, `lower` adds `level`, and `fill` sets the offset to it.
    """

    kind: Literal["add", "lower", "fill", "floor"]
    level: float = 0.0
    tests: tuple[Test, ...] = ()
    term: Term | None = None

    @property
    def swallows(self) -> bool:
        """Whether nothing is left of a score that it hides."""
        return self.kind in ("lower", "fill") and self.level <= SWALLOWS


@dataclass(frozen=True)
class Logits:
    terms: tuple[Term, ...] = ()
    steps: tuple[Step, ...] = ()

    def times(self, factor: float) -> Logits:
        def scaled(term: Term) -> Term:
            return replace(term, factor=term.factor * factor)

        with np.errstate(over="ignore"):
            steps = tuple(
                replace(
                    s, level=float(np.float32(s.level * factor)), term=s.term and scaled(s.term)
                )
                for s in self.steps
            )
        return Logits(tuple(map(scaled, self.terms)), steps)

    @property
    def is_a_sum(self) -> bool:
        """Whether its steps may follow any others."""
        return all(step.kind in ("add", "lower") for step in self.steps[1:]) and not any(
            step.kind == "floor" for step in self.steps
        )

    @property
    def replacement(self) -> Step | None:
        """The only step, if the whole is `Where(tests, the sum of the terms, level)`."""
        if len(self.steps) != 1 or (step := self.steps[0]).kind not in ("lower", "fill"):
            return None
        is_gated = all(term.tests == step.tests for term in self.terms)
        return step if is_gated or step.swallows else None

    def operands(self, but: Term | None = None) -> Iterator[tuple[ir.Value, Dims]]:
        """Yield each tensor that it reads, with the dims that it is broadcast against."""
        terms = [*self.terms, *(step.term for step in self.steps if step.term)]
        yield from ((term.value, term.scores) for term in terms if term is not but)
        for part in list[Term | Step]([*terms, *self.steps]):
            yield from ((test.condition.value, test.scores) for test in part.tests)


class MaskReader:
    def __init__(self, graph: ir.Graph, sizes: ShapeAnalysis, bounds: Bounds) -> None:
        self.sizes, self.bounds = sizes, bounds
        self.conditions = Conditions(graph, sizes, bounds)
        self._large = {value for value in graph.inputs if _is_float(value)}
        """The tensors that may hold a mask's constants."""
        for node in graph:
            if op(node) in ("Log", "ConstantOfShape") or op(node) in _CARRIERS:
                self._note(node)

    def _note(self, node: ir.Node) -> None:
        if not _is_float(node.outputs[0]):
            return
        if op(node) == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            is_large = fill is not None and abs(fill.numpy()).max() >= _LARGE
        else:
            is_large = op(node) == "Log" or any(map(self.is_large, inputs_of(node)))
        self._large.update(node.outputs if is_large else ())

    def is_large(self, value: ir.Value) -> bool:
        if _is_float(value) and (array := constant(value)) is not None:
            return bool(array.size) and max(float(array.max()), -float(array.min())) >= _LARGE
        return value in self._large

    def read(self, value: ir.Value, scores: Dims, path: Collection[ir.Value] = ()) -> Logits:
        """Return a tensor's logits, looking inside `path` and whatever may hold a mask."""
        found = self._read(value, scores, path, _DEPTH)
        steps = _merged(found.steps)
        # A term need not be taken out where it is swallowed anyway.
        gates = {test for step in steps if not step.swallows for test in step.tests}
        terms = (replace(t, tests=tuple(filter(gates.__contains__, t.tests))) for t in found.terms)
        return Logits(tuple(terms), steps)

    def hidden_unless(self, value: ir.Value, scores: Dims) -> Logits:
        """Return the logits of a boolean mask that stands for 0 and minus infinity."""
        return self._filled(Logits(), value, True, -np.inf, scores)

    def _read(
        self, value: ir.Value, scores: Dims, path: Collection[ir.Value], depth: int
    ) -> Logits:
        expect(value in self.sizes.dims, f"the shape of {value.name} is not known")
        expect(depth, "its mask is spelt in too many nodes")
        is_large, node = self.is_large(value), value.producer()
        if is_large and (found := self._two_valued(value, scores, 1)):
            return found
        is_open = is_large or value in path
        if node and is_open and (inside := self._inside(node, scores, path, depth - 1)):
            return inside
        term = Term(value, scores)
        return Logits(steps=(Step("add", term=term),)) if is_large else Logits((term,))

    def _two_valued(self, value: ir.Value, scores: Dims, sign: int) -> Logits | None:
        """Return the logits of a tensor that, times `sign`, is 0 or else one lower level."""
        choice = self.conditions.choice(value)
        for found in choice.spellings() if choice else ():
            if found.inside == 0 >= sign * found.outside:
                tests = tuple(Test(condition, scores) for condition in found.conditions)
                step = Step("lower", _level(sign * found.outside, value), tests)
                return Logits(steps=(step,) if tests else ())
        return None

    def _inside(
        self, node: ir.Node, scores: Dims, path: Collection[ir.Value], depth: int
    ) -> Logits | None:
        def read(value: ir.Value, against: Dims = scores) -> Logits:
            return self._read(value, against, path, depth)

        kind, inputs, result, dims = op(node), inputs_of(node), node.outputs[0], self.sizes.dims
        if (scaled := scaling(node)) and (scaled[1] <= 1 or result in path):
            return read(scaled[0]).times(scaled[1])
        if kind in ("Add", "Sub"):
            a, b = map(read, inputs)
            if kind == "Sub":
                whole = Logits(steps=(Step("add", term=Term(inputs[1], scores)),)) if b.steps else b
                b = (b.steps and self._two_valued(inputs[1], scores, -1)) or whole.times(-1)
            a, b = (a, b) if b.is_a_sum else (b, a)
            later = (replace(s, kind="lower") if s.kind == "fill" else s for s in b.steps)
            return Logits(a.terms + b.terms, (*a.steps, *later)) if b.is_a_sum else None
        if kind in ("Where", "Max") and len(inputs) == 2 + (kind == "Where"):
            for is_first, (kept, other) in zip((True, False), (inputs[-2:], inputs[:-3:-1])):  # noqa: B905
                fill = self.conditions.choice(other)
                if fill and not fill.conditions and (level := _level(fill.inside, other)) < 0:
                    if kind == "Where":
                        return self._filled(read(kept), inputs[0], is_first, level, scores)
                    if level <= SWALLOWS:
                        found = read(kept)
                        return replace(found, steps=(*found.steps, Step("floor", level)))
        if kind == "Cast" and _is_float(inputs[0]) and not is_lossy_cast(inputs[0].producer()):
            found = read(inputs[0])  # Rounding a mask may turn its constant into infinity.
            return found if not found.steps or result.dtype == ir.DataType.FLOAT else None
        if kind == "Expand":
            return read(inputs[0])
        if kind in RESHAPES and result in path:
            return read(inputs[0], dims[inputs[0]])
        while node and op(node) in RESHAPES and (given := inputs_of(node)[0]) in dims:
            if is_aligned(dims[given], dims[result]):
                return read(given)
            node = given.producer()  # type: ignore[assignment]
        return None

    def _filled(
        self, kept: Logits, condition: ir.Value, when: bool, level: float, scores: Dims
    ) -> Logits:
        """Return logits that are `kept` where the condition is `when`, and else `level`."""
        choice = self.conditions.choice(condition)
        assert choice is not None
        found = [c.conditions for c in choice.spellings() if c.inside == when]
        tests = tuple(Test(c, scores) for c in (found or [(Condition(condition, when),)])[0])
        if not tests:
            return kept
        terms = tuple(replace(term, tests=(*term.tests, *tests)) for term in kept.terms)
        return Logits(terms, (*kept.steps, Step("fill", level, tests)))


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _level(number: float, value: ir.Value) -> float:
    """Return a mask's level. Any type's lowest swallows a score, and twice that overflows."""
    assert value.dtype is not None
    return _LOWEST if number == value.dtype.min else float(number)


def hiding_levels(steps: Sequence[Step]) -> dict[tuple[int, ...], float]:
    """Return the offset for each set of steps that hide a score, if they are all known."""
    hiding = [number for number, step in enumerate(steps) if step.tests]
    levels: dict[tuple[int, ...], float] = {}
    if len(steps) > _MOST_STEPS or any(step.term for step in steps):
        return levels
    for count in range(1, len(hiding) + 1):
        for active in itertools.combinations(hiding, count):
            offset = np.float32(0)
            for number, step in enumerate(steps):
                level = np.float32(step.level)
                if step.kind == "floor":
                    offset = max(offset, level)
                elif number in active:
                    with np.errstate(over="ignore"):
                        offset = level if step.kind == "fill" else offset + level
            levels[active] = float(offset)
    return levels


def every_test(steps: Sequence[Step]) -> tuple[Test, ...]:
    return tuple(dict.fromkeys(test for step in steps for test in step.tests))


def _merged(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Return one step, if the scores are swallowed alike wherever any of them hides one."""
    levels = set(hiding_levels(steps).values())
    if len(steps) > 1 and len(levels) == 1 and min(levels) <= SWALLOWS:
        return (Step("fill", min(levels), every_test(steps)),)
    return steps
