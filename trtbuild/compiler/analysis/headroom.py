"""Widen a profile, as far as the model runs."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.runnable import Knob, Runnable, knobs, nearest_size
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import CORNERS, Corner, Point, Ranges, between

log = logging.getLogger(__name__)
_STEPS = [1 << n for n in range(9)]
_ENDS: tuple[Corner, Corner] = ("max", "min")


def _together(free: Sequence[Knob], points: Sequence[Point]) -> list[Knob]:
    """Axes with the same sizes move as one, even if the exporter gave them different names."""
    groups: dict[tuple[object, ...], Knob] = {}
    for knob in free:
        key = (knob.is_value, *map(knob.get, points))
        groups[key] = replace(knob, axes=(*groups[key].axes, *knob.axes)) if key in groups else knob
    return list(groups.values())


class Widener:
    """For a normalised model."""

    def __init__(self, model: ir.Model, runnable: Runnable, profile: Ranges) -> None:
        self._runnable = runnable
        self._points = {corner: Point.at(profile, corner) for corner in CORNERS}
        self._free = knobs(model.graph, self._points["opt"])

    @property
    def profile(self) -> Ranges:
        return between(*self._points.values())

    def add_headroom(self, share: float, fixed: Sequence[Knob] = ()) -> None:
        free = [knob for knob in self._free if knob not in fixed]
        for knob in _together(free, list(self._points.values())):
            low, high = (knob.get(self._points[corner]) for corner in ("min", "max"))
            if low < high:
                self._reach(knob, "max", math.ceil(round(high * (1 + share), 6)))
                self._reach(knob, "min", max(math.floor(low / (1 + share)), min(low, 1)))

    def set_batch(self, low: int, high: int) -> list[Knob]:
        """The batch is the first dynamic axis 0, with the other axes 0 that have its sizes."""
        firsts = [k for k in self._free if not k.is_value and any(i == 0 for _, i in k.axes)]
        if not firsts:
            raise InputError(
                "the model has no dynamic batch axis",
                hint="leave --batch out, or export it with one",
            )
        knob = _together(firsts, list(self._points.values()))[0]
        old = [knob.get(point) for point in self._points.values()]
        if old[0] < low or old[2] > high:
            log.warning("--batch leaves out some of the batch sizes from %d to %d", old[0], old[2])
        for corner, size in zip(CORNERS, (low, min(max(old[1], low), high), high), strict=True):
            self._points[corner] = knob.set(self._points[corner], size)
        return [first for first in firsts if first.axes[0] in knob.axes]

    def double_to(self, point: Point) -> None:
        """Double each max, and halve each min, that `point` is beyond."""
        groups = _together(self._free, [*self._points.values(), point])
        for corner in _ENDS:
            pick, wanted = (max if corner == "max" else min), dict[Knob, int]()
            for knob in groups:
                size, bound = knob.get(point), knob.get(self._points[corner])
                if pick(size, bound) != bound:
                    self._points[corner] = knob.set(self._points[corner], size)
                    while pick(size, bound) != bound:
                        bound = max(2 * bound, 1) if corner == "max" else min(bound // 2, bound - 1)
                        bound = size if min(bound, size) < 1 else bound
                    wanted[knob] = bound
            for knob, bound in wanted.items():
                self._reach(knob, corner, bound)

    def _step(self, knob: Knob) -> int:
        """The spacing of the sizes that run."""
        point = self._points["min"]
        for step in _STEPS:
            sizes = (knob.get(point) + step * n for n in (1, 2, 3))
            if not any(self._runnable.fault(knob.set(point, size)) for size in sizes):
                return step
        return 1

    def _reach(self, knob: Knob, corner: Corner, wanted: int) -> None:
        point = self._points[corner]
        start = knob.get(point)
        if wanted == start:
            return
        step = self._step(knob) * (1 if corner == "max" else -1)

        def fault(steps: int) -> str | None:
            size = start + steps * step
            return (
                "it would be empty"
                if size < min(wanted, 1)
                else self._runnable.fault(knob.set(point, size))
            )

        steps = -((start - wanted) // step)
        if why := fault(steps):
            steps = nearest_size(lambda n: not fault(n), steps, 0)
            log.warning(
                "the %s of %s stops at %d, not %d: %s",
                corner,
                knob,
                start + steps * step,
                wanted,
                why,
            )
        elif start + steps * step != wanted:
            log.info(
                "%s runs in steps of %d, so its %s is %d",
                knob,
                abs(step),
                corner,
                start + steps * step,
            )
        self._points[corner] = knob.set(point, start + steps * step)
