"""Which level of a pyramid a box belongs to.

Every formula rises with the area, so it comes down to the areas at which the level changes. Those
are found once, to the last bit, and no GPU's logarithm can then move a box across a boundary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.plugins.arguments import array, struct
from trtbuild.shapes.feeds import Array

MOST_LEVELS = 10
NO_LEVEL = -1

FORMULAS: dict[str, Callable[[Array, int], Array]] = {
    "paddle": lambda ratio, level: np.log2(ratio + 1e-6) + level,
    "detectron2": lambda ratio, level: level + np.log2(ratio + 1e-8),
    "torchvision": lambda ratio, level: level + np.log2(ratio) + 1e-6,
    "mmdeploy": lambda ratio, level: np.floor(np.log2(ratio + 1e-6)) + level,
}
"""Before the floor. `ratio` is the square root of the area, over the reference scale."""


@dataclass(frozen=True)
class Levels:
    areas: tuple[float, ...]
    """The least area of each level but the first."""
    of_negative_area: int = NO_LEVEL
    inverted_is_empty: bool = False
    pixel_offset: bool = False

    def of(self, boxes: Array) -> Array:
        sides = boxes[:, 2:].astype(np.float32) - boxes[:, :2]
        area = (sides + self.pixel_offset).prod(1)
        if self.inverted_is_empty:
            area[(sides < 0).any(1)] = 0
        levels = np.searchsorted(np.array(self.areas, np.float32), area, "right")
        return np.where(area >= 0, levels, self.of_negative_area)

    def as_struct(self) -> Any:
        flags = self.of_negative_area, self.inverted_is_empty, float(self.pixel_offset)
        return struct(len(self.areas) + 1, *flags, array(map(float, self.areas), MOST_LEVELS, 0.0))


def least_areas(level_of: Callable[[Array], Array], levels: Sequence[int]) -> tuple[float, ...]:
    """Return the least float32 that reaches each level. Floats order as their bits do."""
    below = np.full(len(levels), -1)
    reaches = np.full(len(levels), np.float32(np.inf).view(np.int32), np.int64)
    while (reaches - below > 1).any():
        middle = (below + reaches + 1) // 2
        with np.errstate(divide="ignore"):
            enough = level_of(middle.astype(np.int32).view(np.float32)) >= np.array(levels)
        below, reaches = np.where(enough, below, middle), np.where(enough, middle, reaches)
    return tuple(reaches.astype(np.int32).view(np.float32).tolist())


@functools.cache
def by_formula(
    formula: str, first: int, count: int, refer_level: int, refer_scale: float, pixel_offset: bool
) -> Levels:
    areas = least_areas(
        lambda area: FORMULAS[formula](np.sqrt(area) / refer_scale, refer_level),
        range(first + 1, first + count),
    )
    of_negative_area = 0 if formula in ("paddle", "mmdeploy") else NO_LEVEL
    return Levels(areas, of_negative_area, formula == "paddle", pixel_offset)


def varied_boxes(random: np.random.Generator, count: int) -> Array:
    """Return boxes for examples, from 4 to 800 pixels a side."""
    corners = random.random((count, 2)) * 200 - 30
    sides = 4 * 200 ** random.random((count, 1)) * (1 + random.random((count, 2)) / 2)
    return np.concatenate([corners, corners + sides], 1).astype(np.float32)
