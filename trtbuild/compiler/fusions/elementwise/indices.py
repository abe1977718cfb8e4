"""Indices as sums of steps with symbolic factors, so that most divisions never happen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trtbuild.shapes.symbolic import Size


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[int, Size], ...] = ()
    """Steps, each with its factor. A step here is at least 0 and below a known extent."""
    offset: Size = 0

    @classmethod
    def of(cls, terms: Iterable[tuple[int, Size]], offset: Size = 0) -> Index:
        factors: dict[int, Size] = {}
        for step, factor in terms:
            factors[step] = factors.get(step, 0) + factor
        return cls(tuple(sorted(term for term in factors.items() if term[1] != 0)), offset)

    def __add__(self, other: Index | Size) -> Index:
        other = other if isinstance(other, Index) else Index((), other)
        return Index.of(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, by: Size) -> Index:
        return Index.of(((step, factor * by) for step, factor in self.terms), self.offset * by)


Point = tuple[Index, ...]
"""An index along each axis of a tensor."""


def flat(point: Sequence[Index], dims: Sequence[Size]) -> Index:
    offset = Index()
    for index, size in zip(point, dims, strict=True):
        offset = offset * size + index
    return offset


def moved(point: Point, axis: int, index: Index) -> Point:
    return (*point[:axis], index, *point[axis + 1 :])
