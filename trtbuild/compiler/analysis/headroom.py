"""Widen a profile, as far as the model runs."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.relations import Relation, related
from trtbuild.compiler.analysis.runnable import FreeDim, Runnable, free_dims, nearest_size, together
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import CORNERS, Corner, Point, Ranges, between

log = logging.getLogger(__name__)
_STEPS = [1 << n for n in range(9)]
_ENDS: tuple[Corner, Corner] = ("max", "min")


class Widener:
    """A normalised model's profile, which is widened as far as the model runs."""

    def __init__(
        self,
        model: ir.Model,
        runnable: Runnable,
        profile: Ranges,
        relations: Sequence[Relation] = (),
    ) -> None:
        self._runnable, self._relations = runnable, relations
        self._points = {corner: Point.at(profile, corner) for corner in CORNERS}
        following = {axis for relation in relations for axis in relation.target.axes}
        free = free_dims(model.graph, self._points["opt"])
        self._free = [dim for dim in free if following.isdisjoint(dim.axes)]

    def _set(self, dim: FreeDim, point: Point, size: int) -> Point:
        return related(dim.set(point, size), self._relations)

    @property
    def profile(self) -> Ranges:
        return between(*self._points.values())

    def add_headroom(self, share: float, fixed: Sequence[FreeDim] = ()) -> None:
        free = [dim for dim in self._free if dim not in fixed]
        for dim in together(free, list(self._points.values())):
            low, high = (dim.get(self._points[corner]) for corner in ("min", "max"))
            if low < high:
                self._reach(dim, "max", math.ceil(round(high * (1 + share), 6)))
                self._reach(dim, "min", max(math.floor(low / (1 + share)), min(low, 1)))

    def set_batch(self, low: int, high: int) -> list[FreeDim]:
        """Set the batch: the first dynamic axis 0, and the other axes 0 with its sizes."""
        firsts = [k for k in self._free if not k.is_value and any(i == 0 for _, i in k.axes)]
        if not firsts:
            raise InputError(
                "the model has no dynamic batch axis",
                hint="leave --batch out, or export it with one",
            )
        dim = together(firsts, list(self._points.values()))[0]
        old = [dim.get(point) for point in self._points.values()]
        if old[0] < low or old[2] > high:
            log.warning("--batch leaves out some of the batch sizes from %d to %d", old[0], old[2])
        for corner, size in zip(CORNERS, (low, min(max(old[1], low), high), high), strict=True):
            self._points[corner] = self._set(dim, self._points[corner], size)
        return [first for first in firsts if first.axes[0] in dim.axes]

    def double_to(self, point: Point) -> None:
        """Double each max, and halve each min, that `point` is beyond."""
        groups = together(self._free, [*self._points.values(), point])
        for corner in _ENDS:
            pick, wanted = (max if corner == "max" else min), dict[FreeDim, int]()
            for dim in groups:
                size, bound = dim.get(point), dim.get(self._points[corner])
                if pick(size, bound) != bound:
                    self._points[corner] = self._set(dim, self._points[corner], size)
                    while pick(size, bound) != bound:
                        bound = max(2 * bound, 1) if corner == "max" else min(bound // 2, bound - 1)
                        bound = size if min(bound, size) < 1 else bound
                    wanted[dim] = bound
            for dim, bound in wanted.items():
                self._reach(dim, corner, bound)

    def _step(self, dim: FreeDim) -> int:
        """Return the spacing of the sizes that run."""
        point = self._points["min"]
        for step in _STEPS:
            sizes = (dim.get(point) + step * n for n in (1, 2, 3))
            if not any(self._runnable.fault(self._set(dim, point, size)) for size in sizes):
                return step
        return 1

    def _reach(self, dim: FreeDim, corner: Corner, wanted: int) -> None:
        point = self._points[corner]
        start = dim.get(point)
        if wanted == start:
            return
        step = self._step(dim) * (1 if corner == "max" else -1)

        def fault(steps: int) -> str | None:
            size = start + steps * step
            return (
                "it would be empty"
                if size < min(wanted, 1)
                else self._runnable.fault(self._set(dim, point, size))
            )

        steps = -((start - wanted) // step)
        if why := fault(steps):
            steps = nearest_size(lambda n: not fault(n), steps, 0)
            log.warning(
                "the %s of %s stops at %d, not %d: %s",
                corner,
                dim,
                start + steps * step,
                wanted,
                why,
            )
        elif start + steps * step != wanted:
            log.info(
                "%s runs in steps of %d, so its %s is %d",
                dim,
                abs(step),
                corner,
                start + steps * step,
            )
        self._points[corner] = self._set(dim, point, start + steps * step)
