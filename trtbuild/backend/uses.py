"""The shapes at which a graph's kernels will run, so that they can be made ready beforehand."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from trtbuild.artifact.manifest import KernelUse
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.errors import InputError
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import signature
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.elementwise.view import View
from trtbuild.plugins.spec import Operator
from trtbuild.shapes.ranges import Point, Ranges, Shape, excesses
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection
from trtbuild.shapes.symbolic import Expr

_COMMONEST, _STEPS = 4, 24
_DEVICES = Device(80, 108), Device(90, 132)


def usual_points(collection: Collection | None, profiles: Sequence[Ranges]) -> list[Point]:
    """Return the commonest, the smallest and the largest collected shapes in the profiles."""
    statistics = collection and collection.statistics
    counts = statistics.counts() if statistics else Counter[Point]()
    held = [p for p, _ in counts.most_common() if any(not excesses(own, p) for own in profiles)]
    ends = [end(held, key=Point.sort_key) for end in (min, max)] if held else []
    return [*dict.fromkeys([*held[:_COMMONEST], *ends])]


def points_between(profiles: Sequence[Ranges]) -> list[Point]:
    """Return shapes from each profile's min to its max, in even steps of a logarithmic scale."""

    def part_way(low: Shape, high: Shape, share: float) -> Shape:
        pairs = zip(low, high, strict=True)
        return tuple(
            round(max(a, 1) ** (1 - share) * b**share) if a < b > 0 else a for a, b in pairs
        )

    found: list[Point] = []
    for profile, step in itertools.product(profiles, range(_STEPS + 1)):
        low, high = Point.at(profile, "min"), Point.at(profile, "max")
        shapes, values = (
            {name: part_way(least[name], most[name], step / _STEPS) for name in least}
            for least, most in ((low.shapes, high.shapes), (low.values, high.values))
        )
        found.append(Point(shapes, values))
    return [*dict.fromkeys(found)]


class Uses:
    """A graph's operators of ours, at one set of the inputs' shapes after another."""

    def __init__(self, model: ir.Model, profiles: Sequence[Ranges], collected: Ranges) -> None:
        self._profiles, self._collected = profiles, collected
        self._seen, self._needs = set[str](), set[object]()
        self._nodes: dict[object, tuple[ir.Node, Operator]] = {}
        ours = [(node, own) for node in model.graph if is_ours(node) and (own := operator_of(node))]
        if not (ours := [pair for pair in ours if not isinstance(pair[1], View)]):
            return
        sizes = self._sizes = shapes_of(model)
        self._ranges = [CutRanges(model, sizes, profile, collected) for profile in profiles]
        for node, operator in ours:
            values = filter(None, (*node.inputs, *node.outputs))
            forms = [(v.dtype, v.is_initializer(), *sizes.dims.get(v, "?")) for v in values]
            self._nodes.setdefault((operator, *forms), (node, operator))

    def at_opt(self) -> list[KernelUse]:
        found = [pair for own in self._profiles for pair in self._new(own, Point.at(own, "opt"))]
        self._needs.update(_need(*pair) for pair in found)
        return [use for _, use in found]

    def at(self, points: Sequence[Point]) -> list[KernelUse]:
        """Return those that need other programs, or another timing, than any returned so far."""
        found = []
        for point in points:
            profile = next(own for own in self._profiles if not excesses(own, point))
            for operator, use in self._new(profile, point):
                if (need := _need(operator, use)) and need not in self._needs:
                    self._needs.add(need)
                    found.append(use)
        return found

    def _new(self, profile: Ranges, point: Point) -> Iterator[tuple[Operator, KernelUse]]:
        if not self._nodes:
            return
        sizes, ranges = self._sizes, self._ranges[self._profiles.index(profile)]
        given = self._collected | {name: point.range_of(name) for name in profile}

        def usual(symbol: Expr) -> int:
            return ranges.seen(symbol).opt if sizes.inner_symbols([symbol]) else 0

        def shape_of(value: ir.Value) -> Shape:
            bounds = ranges.of(value)
            spans = zip(
                bounds.min, sizes.at(sizes.dims[value], given, usual), bounds.max, strict=True
            )
            return tuple(min(max(size, low, 1), high) for low, size, high in spans)

        for node, operator in self._nodes.values():
            with contextlib.suppress(InputError):  # Then it is made ready at its first call.
                if (key := repr(use := _use(node, operator, shape_of))) not in self._seen:
                    self._seen.add(key)
                    yield operator, use


def _need(operator: Operator, use: KernelUse) -> object:
    """Return what tells uses apart that would be compiled or timed apart."""
    tensors = use.tensors()
    with contextlib.suppress(InputError):
        programs = [p for device in _DEVICES for p in operator.variants(*tensors, device)]
        return operator, repr(operator.tuning_key(*tensors)), frozenset(programs)
    return None


def _use(node: ir.Node, operator: Operator, shape_of: Callable[[ir.Value], Shape]) -> KernelUse:
    given = data_inputs(node, operator)
    inputs, outputs = (
        [
            TensorSpec("", spec.dtype, shape_of(value))
            for value, spec in zip(side, signature(side), strict=True)
        ]
        for side in (given, node.outputs)
    )
    weights = [n for n, value in enumerate(given) if value.is_initializer()] or None
    return KernelUse(operator.name(), operator.attributes(), inputs, outputs, weights)
