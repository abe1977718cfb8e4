"""Show that a profile's min, opt and max run, since TensorRT builds even when they do not."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtbuild.compiler.analysis.dry_run import DryRun
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import RunError, UnrunnableError
from trtbuild.errors import InputError
from trtbuild.model.bodies import hides_sizes
from trtbuild.model.dependence import analyse, known_only_on_the_device, shape_operands
from trtbuild.model.structure import signature
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import CORNERS, Corner, Point, Range, Shape
from trtbuild.shapes.signature import Axis, dynamic_axes

log = logging.getLogger(__name__)

_NEIGHBOURS = 32
"""How many sizes beside a bad one are tried in turn. It finds multiples of 32."""


@dataclass(frozen=True)
class FreeDim:
    """A group of axes that must be equal, or one element of a shape tensor."""

    axes: tuple[Axis, ...]
    is_value: bool = False

    def get(self, point: Point) -> int:
        name, index = self.axes[0]
        return (point.values if self.is_value else point.shapes)[name][index]

    def set(self, point: Point, size: int) -> Point:
        table: dict[str, Shape] = dict(point.values if self.is_value else point.shapes)
        for name, index in self.axes:
            table[name] = (*table[name][:index], size, *table[name][index + 1 :])
        return Point(point.shapes, table) if self.is_value else Point(table, point.values)

    def __str__(self) -> str:
        name, index = self.axes[0]
        return f"{'element' if self.is_value else 'axis'} {index} of {name}"


def free_dims(graph: ir.Graph, point: Point) -> list[FreeDim]:
    found = [FreeDim(tuple(axes)) for axes in dynamic_axes(signature(graph.inputs)).values()]
    for name, values in point.values.items():
        found += [FreeDim(((name, index),), is_value=True) for index in range(len(values))]
    return found


def together(free: Sequence[FreeDim], points: Sequence[Point]) -> list[FreeDim]:
    """Join the axes that have the same sizes, even if the exporter named them apart."""
    groups: dict[tuple[object, ...], FreeDim] = {}
    for dim in free:
        key = (dim.is_value, *map(dim.get, points))
        groups[key] = replace(dim, axes=(*groups[key].axes, *dim.axes)) if key in groups else dim
    return list(groups.values())


class Runnable:
    """A test of whether a model runs at a point: a dry run, or if need be a real one."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.dry_run = DryRun(model)
        self._on_data = analyse(model.graph).on_data
        self.fault = functools.cache(self._fault)

    @functools.cached_property
    def _executor(self) -> Executor | None:
        graph = self.model.graph
        data = known_only_on_the_device(graph) if self._on_data else set()
        if any(hides_sizes(n) or not data.isdisjoint(shape_operands(n)) for n in graph if data):
            return None  # On made-up data, its sizes could be anything.
        try:
            return Executor(self.model)
        except UnrunnableError as error:
            log.warning("the profile is only partly checked: %s: %s", error.message, *error.details)
            return None

    def _fault(self, point: Point) -> str | None:
        trace = self.dry_run.trace(point)
        if trace.fault or trace.complete or self._executor is None:
            return trace.fault
        try:
            self._executor.run(synthesise(signature(self.model.graph.inputs), point))
        except RunError as error:
            if not self._on_data:
                return error.details[0]
            log.warning(
                "%s does not run on made-up data, though it may on yours: %s", point, *error.details
            )
        return None

    def check(self, profile: Mapping[str, Range]) -> None:
        points = {corner: Point.at(profile, corner) for corner in CORNERS}
        order: tuple[Corner, ...] = ("min", "max", "opt")
        for corner in order:
            if fault := self.fault(points[corner]):
                raise InputError(
                    f"the profile's {corner} shape does not run: {points[corner]}",
                    fault,
                    hint=self._advice(points, corner),
                )

    def _advice(self, points: Mapping[Corner, Point], corner: Corner) -> str:
        bad = points[corner]
        free = free_dims(self.model.graph, bad)
        order: tuple[Corner, ...] = ("opt", "min", "max")
        good = next((points[other] for other in order if not self.fault(points[other])), None)
        if good is None:
            return self._advice_from_nothing(bad, free)
        # Move from the good point to the bad one, a dim at a time, until it breaks.
        for dim in free:
            moved = dim.set(good, dim.get(bad))
            if self.fault(moved):
                break
            good = moved
        size = nearest_size(lambda n: not self.fault(dim.set(good, n)), dim.get(bad), dim.get(good))
        side = "up to" if size < dim.get(bad) else "down to"
        return f"{dim} works {side} {size}; change --{corner}-shapes or the range file"

    def _advice_from_nothing(self, bad: Point, free: list[FreeDim]) -> str:
        def works(dim: FreeDim, size: int) -> bool:
            trace = self.dry_run.trace(dim.set(bad, size))
            return trace.complete and not trace.fault

        for dim in free:
            start = dim.get(bad)
            for size in (1, max(start, 1) << 8):
                if works(dim, size):
                    size = nearest_size(functools.partial(works, dim), start, size)
                    return f"{dim} works at {size}; change the shapes or the range file"
        listing = ", ".join(map(str, free))
        return f"no corner runs; check {listing}" if free else "export the model again"


def nearest_size(works: Callable[[int], bool], bad: int, good: int) -> int:
    """Return the size nearest to `bad`, on the way to `good`, that works."""
    step = 1 if good > bad else -1
    for size in range(bad + step, good, step)[:_NEIGHBOURS]:
        if works(size):
            return size
        bad = size
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if works(middle) else (good, middle)
    return good
