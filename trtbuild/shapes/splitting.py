"""Several profiles for one histogram of shapes.

A sample costs the elements in the max shapes of the tightest profile that holds it, since that is
what TensorRT sizes its memory for. The search lowers the sum over all samples. The last profile
reaches the max of the whole range, so together they leave no gap.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import CORNERS, Point, Range, Ranges, typical

log = logging.getLogger(__name__)

MOST_AUTO = 4
WORTH = 0.25
"""`auto` adds a profile if it saves this share of the cost. Each adds about one build's time."""
_SEEDS = 24


class _Space:
    """The points as rows of numbers: every input's shape, then a shape tensor's contents."""

    def __init__(self, whole: Ranges) -> None:
        self._whole = whole
        self._parts = [(name, False) for name in whole]
        self._parts += [(name, True) for name, bounds in whole.items() if bounds.values]
        self.low, _, self.high = (np.array(self.row(Point.at(whole, c)), np.int64) for c in CORNERS)
        lengths = [len(self._part(Point.at(whole, "max"), part)) for part in self._parts]
        self._cuts = np.cumsum(lengths)[:-1]

    @staticmethod
    def _part(point: Point, part: tuple[str, bool]) -> tuple[int, ...]:
        return (point.values if part[1] else point.shapes).get(part[0], ())

    def row(self, point: Point) -> list[int]:
        return [size for part in self._parts for size in self._part(point, part)]

    def volume(self, rows: Array) -> Array:
        parts = np.split(np.maximum(rows, 1).astype(np.float64), self._cuts, -1)
        total: Array = np.sum([part.prod(-1) for part in parts], 0)
        return total

    def profile(self, *corners: Array) -> Ranges:
        split = [[tuple(p.tolist()) for p in np.split(row, self._cuts)] for row in corners]
        ranges = dict(zip(self._parts, (Range(*r) for r in zip(*split, strict=True)), strict=True))
        return {n: replace(ranges[n, False], values=ranges.get((n, True))) for n in self._whole}


class _Search:
    def __init__(self, space: _Space, rows: Array, weights: Array) -> None:
        self._space, self._rows, self._weights = space, rows, weights
        groups: dict[bytes, list[int]] = {}
        for index, column in enumerate(np.vstack([rows, space.low, space.high]).T):
            if column[-2] < column[-1]:
                groups.setdefault(column.tobytes(), []).append(index)
        self.axes = list(groups.values())
        """Columns that vary, with those that are always equal together."""
        self._varying = rows[:, [columns[0] for columns in self.axes]]
        self._levels = [np.unique(column, return_inverse=True) for column in self._varying.T]
        order = np.argsort(space.volume(rows), kind="stable")
        by_weight = np.searchsorted(
            weights[order].cumsum(), np.linspace(0, weights.sum(), _SEEDS)[:-1]
        )
        by_rank = np.linspace(0, len(rows) - 1, _SEEDS).astype(int)
        self._seeds = rows[order[np.union1d(by_weight, by_rank)]]

    def _holds(self, top: Array) -> Array:
        inside: Array = self._varying <= top[[columns[0] for columns in self.axes]]
        return inside

    def costs(self, tops: list[Array]) -> Array:
        """Return each sample's cost in each profile."""
        volume = self._space.volume
        return np.array([np.where(self._holds(t).all(1), volume(t), np.inf) for t in tops])

    def total(self, tops: list[Array]) -> float:
        return float(self.costs(tops).min(0) @ self._weights)

    def best_addition(self, tops: list[Array]) -> Array:
        paid = self.costs(tops).min(0)
        found = [self._descend(seed, paid) for seed in self._seeds]
        return min(
            found, key=lambda top: float(np.minimum(paid, self.costs([top])[0]) @ self._weights)
        )

    def _descend(self, top: Array, paid: Array) -> Array:
        """Move one axis of a new profile's max at a time to where it saves most."""
        prices, price = np.unique(paid, return_inverse=True)
        for _ in range(2 if len(self.axes) > 1 else 1):
            for axis, (levels, level) in enumerate(self._levels):
                weights = self._weights * np.delete(self._holds(top), axis, 1).all(1)
                table = np.bincount(level * len(prices) + price, weights, len(levels) * len(prices))
                options = np.repeat(top[None], len(levels), 0)
                options[:, self.axes[axis]] = levels[:, None]
                gains = np.maximum(prices - self._space.volume(options)[:, None], 0)
                top = options[(table.reshape(gains.shape).cumsum(0) * gains).sum(1).argmax()]
        return top

    def improved(self, tops: list[Array]) -> list[Array]:
        """Take each but the first out in turn, and put the best back, while that helps."""
        for _ in range(3):
            before = self.total(tops)
            for index in range(1, len(tops)):
                others = tops[:index] + tops[index + 1 :]
                trial = [*tops[:index], self.best_addition(others), *tops[index + 1 :]]
                tops = min(tops, trial, key=self.total)
            if self.total(tops) == before:
                break
        return tops


def split(whole: Ranges, histogram: Mapping[Point, int], count: int | None) -> list[Ranges]:
    """Return up to `count` profiles, the tightest first, or with None as many as pay."""
    space = _Space(whole)
    points = [point for point in histogram if len(space.row(point)) == len(space.low)]
    rows = np.array([space.row(point) for point in points], np.int64).reshape(-1, len(space.low))
    inside = ((space.low <= rows) & (rows <= space.high)).all(1)
    points, rows = ([points[n] for n in np.flatnonzero(inside)], rows[inside])
    tops = [space.high]
    if len(points) > 1:
        search = _Search(space, rows, np.array([histogram[point] for point in points], np.float64))
        while len(tops) < (count or MOST_AUTO):
            more = [*tops, search.best_addition(tops)]
            if search.total(more) >= search.total(tops) * (1 if count else 1 - WORTH):
                break
            tops = more
        tops = sorted(
            search.improved(tops), key=lambda top: (top is space.high, float(space.volume(top)))
        )
        owners = search.costs(tops).argmin(0)
    profiles: list[Ranges] = []
    below = space.low
    for index, top in enumerate(tops if tops[1:] else ()):
        own = {points[n]: histogram[points[n]] for n in np.flatnonzero(owners == index)}
        if len(search.axes) == 1:  # Neighbours share a bound, which is a size that runs.
            low = below
        else:
            low = space.low if top is space.high or not own else rows[owners == index].min(0)
        if own or top is space.high:
            opt = np.array(space.row(typical(own or {points[int(rows.sum(1).argmax())]: 1})))
            profiles.append(space.profile(np.minimum(low, opt), opt, top))
            below = top
    if count and len(profiles or [whole]) < count:
        log.warning(
            "the collected shapes call for %d of the %d profiles", len(profiles or [whole]), count
        )
    return profiles or [whole]
