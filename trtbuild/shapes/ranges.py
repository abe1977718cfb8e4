"""The range of a tensor's shape, and one point within the ranges of a model's inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
Corner = Literal["min", "opt", "max"]
CORNERS: tuple[Corner, ...] = ("min", "opt", "max")


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


@dataclass(frozen=True)
class Range:
    """The bounds of a shape by axis. `values` bounds a shape tensor's contents likewise."""

    min: Shape
    opt: Shape
    max: Shape
    values: Range | None = None

    @classmethod
    def exactly(cls, shape: Shape, values: Range | None = None) -> Range:
        return cls(shape, shape, shape, values)

    def at(self, corner: Corner) -> Shape:
        return {"min": self.min, "opt": self.opt, "max": self.max}[corner]

    def widened(self, other: Range) -> Range:
        """Return the bounds of both ranges, which have one rank, with this one's opt."""
        values = self.values or other.values
        if self.values and other.values:
            is_alike = len(self.values.min) == len(other.values.min)
            values = self.values.widened(other.values) if is_alike else None
        low = tuple(min(pair) for pair in zip(self.min, other.min, strict=True))
        high = tuple(max(pair) for pair in zip(self.max, other.max, strict=True))
        return Range(low, self.opt, high, values)

    def is_regular(self) -> bool:
        """Return whether min, opt and max have one rank, as Paddle's do not always."""
        same = len(self.min) == len(self.opt) == len(self.max)
        return same and (self.values is None or self.values.is_regular())


class Span(NamedTuple):
    """The bounds of one size."""

    min: int
    opt: int
    max: int

    @classmethod
    def of(cls, bounds: Range, index: int) -> Span:
        return cls(bounds.min[index], bounds.opt[index], bounds.max[index])


Ranges = dict[str, Range]
"""By tensor name. A profile is the ranges of a model's inputs."""


@dataclass(frozen=True)
class Point:
    """One combination of input shapes, with the contents of the inputs that are shape tensors."""

    shapes: dict[str, Shape]
    values: dict[str, Shape] = field(default_factory=dict)

    @classmethod
    def at(cls, profile: Mapping[str, Range], corner: Corner) -> Point:
        return cls(
            {name: bounds.at(corner) for name, bounds in profile.items()},
            {name: bounds.values.at(corner) for name, bounds in profile.items() if bounds.values},
        )

    def range_of(self, name: str) -> Range:
        values = Range.exactly(self.values[name]) if name in self.values else None
        return Range.exactly(self.shapes[name], values)

    @property
    def volume(self) -> int:
        """The elements in its shapes. A shape tensor counts as the shape that it holds."""
        parts = (*self.shapes.values(), *self.values.values())
        return sum(math.prod(max(size, 1) for size in part) for part in parts)

    def sort_key(self) -> tuple[int, list[tuple[str, Shape]], list[tuple[str, Shape]]]:
        """Return a key by volume and then contents, which the samples' order cannot change."""
        volume = sum(math.prod(shape) for shape in self.shapes.values())
        return volume, sorted(self.shapes.items()), sorted(self.values.items())

    def __hash__(self) -> int:
        return hash((frozenset(self.shapes.items()), frozenset(self.values.items())))

    def __str__(self) -> str:
        return ", ".join(
            f"{name} = {list(self.values[name]) if name in self.values else format_shape(shape)}"
            for name, shape in self.shapes.items()
        )


def between(low: Point, opt: Point, high: Point) -> Ranges:
    return {
        name: opt.range_of(name).widened(low.range_of(name)).widened(high.range_of(name))
        for name in opt.shapes
    }


def envelope(profiles: Sequence[Ranges]) -> Ranges:
    """Return the bounds of all the profiles, with the first one's opt."""
    return {
        name: functools.reduce(Range.widened, (profile[name] for profile in profiles))
        for name in profiles[0]
    }


def typical(histogram: Mapping[Point, int]) -> Point:
    """Return the most frequent point; ties go to the median by volume."""
    most = max(histogram.values())
    tied = sorted((point for point, n in histogram.items() if n == most), key=Point.sort_key)
    return tied[len(tied) // 2]


@dataclass(frozen=True)
class Excess:
    """One axis of one input, or one element of a shape tensor, beyond a bound."""

    name: str
    index: int
    corner: Corner
    bound: int
    size: int
    is_value: bool = False

    def __str__(self) -> str:
        part = "element" if self.is_value else "axis"
        side = "above" if self.corner == "max" else "below"
        return (
            f"{part} {self.index} of {self.name} is {self.size}, "
            f"{side} the {self.corner} of {self.bound}"
        )


def excesses(profile: Mapping[str, Range], point: Point) -> list[Excess]:
    """Return everything that keeps `point` out of `profile`."""
    found = []
    for name, bounds in profile.items():
        parts = [(bounds, point.shapes[name], False)]
        if bounds.values:
            parts.append((bounds.values, point.values[name], True))
        for part, sizes, is_value in parts:
            for index, (low, size, high) in enumerate(zip(part.min, sizes, part.max, strict=True)):
                if size < low:
                    found.append(Excess(name, index, "min", low, size, is_value))
                elif size > high:
                    found.append(Excess(name, index, "max", high, size, is_value))
    return found


def nearest_excesses(profiles: Sequence[Ranges], point: Point) -> list[Excess]:
    """Return what keeps `point` out of the profile that it is nearest to."""
    beyond = (excesses(profile, point) for profile in profiles)
    return min(beyond, key=lambda found: (len(found), sum(abs(e.size - e.bound) for e in found)))


def corner_points(profiles: Sequence[Mapping[str, Range]]) -> list[Point]:
    """Return each profile's min, opt and max, in that order and without repeats."""
    return list(dict.fromkeys(Point.at(p, corner) for p in profiles for corner in CORNERS))


def varies(profiles: Sequence[Ranges]) -> bool:
    """Return whether any of them takes more than one set of shapes."""
    return any(Point.at(profile, "min") != Point.at(profile, "max") for profile in profiles)


def larger(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """Return each tensor's larger magnitude, in order of name."""
    return {n: max(first.get(n, 0.0), second.get(n, 0.0)) for n in sorted({*first, *second})}
