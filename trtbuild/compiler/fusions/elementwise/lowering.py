"""Lower tensors of one shape to steps, by asking how each of their elements is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.elementwise import arithmetic, gathers, layouts, reductions
from trtbuild.compiler.fusions.elementwise.indices import Index, Point, flat
from trtbuild.compiler.fusions.elementwise.knowledge import Knowledge
from trtbuild.compiler.fusions.elementwise.site import Site, known, type_of
from trtbuild.compiler.fusions.elementwise.steps import FinerBoxError, Steps
from trtbuild.model.structure import op
from trtbuild.plugins.elementwise.operations import FLOATS
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.symbolic import Size, product

RULES = arithmetic.RULES | layouts.RULES | gathers.RULES | reductions.RULES


class Lowering:
    def __init__(
        self, knowledge: Knowledge, steps: Steps, is_inlined: Callable[[ir.Value], bool]
    ) -> None:
        self.steps = steps
        self.zeros: dict[Size, None] = {}
        self.results: dict[ir.Value, int] = {}
        self._knowledge, self._is_inlined = knowledge, is_inlined
        self._found: dict[tuple[ir.Value, Point, int], int] = {}

    @classmethod
    def of(
        cls, knowledge: Knowledge, roots: Sequence[ir.Value], is_inlined: Callable[[ir.Value], bool]
    ) -> Lowering:
        """Lower roots whose dims differ only in ones, on the box that needs fewest divisions."""
        dims = knowledge.sizes.dims
        box = [size for size in known(dims.get(roots[0])) if size != 1] or [1]
        loop = None
        while True:
            steps = Steps(box, loop, knowledge.bounds)
            lowering = cls(knowledge, steps, lambda value: value in roots or is_inlined(value))
            try:
                for root in roots:
                    point = steps.unravel(steps.offset, dims[root])
                    lowering.results[root] = lowering.evaluate(root, point, steps.always)
            except FinerBoxError as finer:
                box, loop = finer.args
            else:
                return lowering

    def evaluate(self, value: ir.Value, point: Point, guard: int) -> int:
        """Return the step that is an element of a tensor, wherever `guard` holds."""
        if (key := (value, point, guard)) in self._found:
            return self._found[key]
        sizes, node, dtype = self._knowledge.sizes, value.producer(), type_of(value)
        dims, array = known(sizes.dims.get(value)), self._knowledge.contents(value)
        expect(self._fits(dims), "it may have 2**31 elements")
        if 0 in dims:
            step = self.steps.constant(0, dtype)
        elif array is not None and (given := self._given(array, dtype, point)) is not None:
            step = given
        elif array is None and node is not None and self._is_inlined(value):
            expect(op(node) in RULES, f"it has no rule for {op(node)}")
            is_sized = all(sizes.origins[s] not in node.outputs for s in sizes.inner_symbols(dims))
            expect(is_sized, "data decides its shape")
            x, output = known(sizes.operands(node)), known(value.index())
            site = Site(
                self.steps,
                self._knowledge,
                x,
                output,
                dims,
                point,
                guard,
                self.evaluate,
                self.zeros,
            )
            step = RULES[op(node)](site)
        else:
            offset = self.steps.index(flat(point, dims))
            step = self.steps("Load", dtype, offset, guard, detail=value)
        self._found[key] = step
        return step

    def _fits(self, dims: Sequence[Size]) -> bool:
        """Return whether 32 bits count it. A size that data decides is checked for each call."""
        most = [self._knowledge.bounds(size)[1] for size in dims]
        return max(most, default=0) >= LARGEST_DIM or math.prod(most) < 2**31

    def _given(self, array: Array, dtype: str, point: Point) -> int | None:
        """Return an element of what the host knows, unless it is better loaded."""
        steps, index, numbers = self.steps, flat(point, array.shape), array.ravel()
        is_one = not index.terms and isinstance(index.offset, int)
        if is_one and 0 <= index.offset < array.size:  # type: ignore[operator]
            numbers = numbers[index.offset :][:1]
        if array.dtype != object:
            is_even = numbers.tobytes() == numbers[:1].tobytes() * numbers.size
            number = float(numbers[0]) if dtype in FLOATS else int(numbers[0])
            return steps.constant(number, dtype) if is_even else None
        *others, result = (steps.size(size, dtype) for size in numbers)
        for place in reversed(range(len(others))):
            result = steps("Where", dtype, steps.below(index, place + 1), others[place], result)
        return result

    def same_as(self, root: ir.Value) -> ir.Value | None:
        """Return the tensor, if there is one, whose bytes a root only copies."""
        steps, dims = self.steps, self._knowledge.sizes.dims
        load = steps.drafts[self.results[root]]
        if load.op != "Load" or load.dtype != type_of(root) or self.has_checks:
            return None
        offset: Index = steps.drafts[load.operands[0]].detail
        is_whole = product(dims[load.detail]) == product(dims[root])
        source: ir.Value = load.detail
        return source if is_whole and offset == steps.offset else None

    @property
    def has_checks(self) -> bool:
        return any(draft.op == "Check" for draft in self.steps.drafts)
