"""How an engine's inputs and outputs differ from its model's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

from trtbuild.shapes.ranges import CORNERS, Point, Range, Ranges
from trtbuild.shapes.statistics import Collection, to_bins

T = TypeVar("T")

EDGES = "trtbuild.edges"
"""The key under which a saved graph's metadata has them."""
LAYOUTS = ("nchw", "nhwc", "chw", "hwc")


@dataclass(frozen=True)
class Preprocess:
    """An input that takes uint8 pictures, red first and with the channels last."""

    input: str
    layout: str
    """That of the model's own input."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"there is no layout '{self.layout}'")

    @property
    def _own(self) -> str:
        return self.layout.replace("c", "") + "c"

    @property
    def permutation(self) -> tuple[int, ...]:
        """For each of the model's axes, the engine's."""
        return tuple(map(self._own.index, self.layout))

    def in_engine(self, shape: tuple[T, ...]) -> tuple[T, ...]:
        return _permuted(shape, self.layout, self._own)

    def in_model(self, shape: tuple[T, ...]) -> tuple[T, ...]:
        return _permuted(shape, self._own, self.layout)

    def channels(self, count: int) -> list[int]:
        """Return, for each of the model's channels, the picture's."""
        return [2, 1, 0, 3][:count] if self.bgr and count > 1 else [*range(count)]


def _permuted(shape: tuple[T, ...], old: str, new: str) -> tuple[T, ...]:
    """Return it in the new layout. One of a wrong rank is left for its user to refuse."""
    return tuple(shape[old.index(axis)] for axis in new) if len(shape) == len(old) else shape


@dataclass(frozen=True)
class Edges:
    outputs: tuple[str, ...] | None = None
    io_precision: str | None = None
    preprocess: Preprocess | None = None

    def __bool__(self) -> bool:
        return bool(self.outputs or self.io_precision or self.preprocess)

    # A range file always describes the model, so that builds with any options can share it.

    def point(self, point: Point, *, in_model: bool) -> Point:
        return replace(
            point, shapes={n: self._shape(n, s, in_model) for n, s in point.shapes.items()}
        )

    def ranges(self, ranges: Ranges, *, in_model: bool) -> Ranges:
        def moved(name: str, bounds: Range) -> Range:
            low, opt, high = (self._shape(name, bounds.at(c), in_model) for c in CORNERS)
            return Range(low, opt, high, bounds.values)

        return {name: moved(name, bounds) for name, bounds in ranges.items()}

    def for_engine(self, collection: Collection | None) -> Collection | None:
        """Return what a range file holds, in the engine's layout."""
        if not (collection and self.preprocess):
            return collection
        if statistics := collection.statistics:
            counts = {self.point(p, in_model=False): n for p, n in statistics.counts().items()}
            statistics = replace(statistics, histogram=to_bins(counts))
        return Collection(self.ranges(collection.ranges, in_model=False), statistics)

    def _shape(self, name: str, shape: tuple[int, ...], in_model: bool) -> tuple[int, ...]:
        if not self.preprocess or name != self.preprocess.input:
            return shape
        return self.preprocess.in_model(shape) if in_model else self.preprocess.in_engine(shape)
