"""One sample, real or known only by its shapes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from trtbuild.shapes.feeds import Feed, point_of, synthesise
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.signature import TensorSpec


class Sample:
    count = 1
    """How many samples it stands for."""
    is_real = True

    def __init__(self, source: str, feed: Feed) -> None:
        self.source, self._feed = source, feed

    @property
    def feed(self) -> Feed:
        return self._feed

    def point(self, shape_inputs: Collection[str]) -> Point:
        return point_of(self._feed, shape_inputs)


class Logged(Sample):
    """A row of a shape log. Its arrays are made up, and only when they are asked for."""

    is_real = False

    def __init__(self, source: str, inputs: Sequence[TensorSpec], point: Point, count: int) -> None:
        self.source, self.count = source, count
        self._inputs, self._point = inputs, point

    @property
    def feed(self) -> Feed:
        return synthesise(self._inputs, self._point)

    def point(self, shape_inputs: Collection[str]) -> Point:
        return self._point
