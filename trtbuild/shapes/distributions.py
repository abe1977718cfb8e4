"""How the sizes of each axis are spread, for people to look at."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from trtbuild.shapes.ranges import Point, Range


def label(name: str, index: int, is_value: bool = False) -> str:
    return f"{name} value {index}" if is_value else f"{name}[{index}]"


def distributions(counts: Mapping[Point, int]) -> dict[str, dict[int, int]]:
    """Return how many samples have each size, for each axis that varies."""
    found: dict[tuple[str, int, bool], Counter[int]] = {}
    for point, count in counts.items():
        for is_value, table in ((False, point.shapes), (True, point.values)):
            for name, sizes in table.items():
                for axis, size in enumerate(sizes):
                    found.setdefault((name, axis, is_value), Counter())[size] += count
    return {
        label(*key): dict(sorted(sizes.items())) for key, sizes in found.items() if len(sizes) > 1
    }


def by_axis(profile: Mapping[str, Range]) -> dict[str, tuple[int, int, int]]:
    """Return each axis's min, opt and max."""
    return {
        label(name, axis, is_value): triple
        for name, whole in profile.items()
        for is_value, part in ((False, whole), (True, whole.values))
        if part
        for axis, triple in enumerate(zip(part.min, part.opt, part.max, strict=False))
    }


def alike(spread: Mapping[str, Mapping[int, int]]) -> list[tuple[list[str], dict[int, int]]]:
    """Return the axes that have one distribution, together."""
    groups: dict[tuple[tuple[int, int], ...], list[str]] = {}
    for name, sizes in spread.items():
        groups.setdefault(tuple(sizes.items()), []).append(name)
    return [(names, dict(sizes)) for sizes, names in groups.items()]


def binned(sizes: Mapping[int, int], most: int) -> list[tuple[int, int, int]]:
    """Return at most that many equal bins, each with its least and greatest size and count."""
    low, span = min(sizes), max(sizes) - min(sizes)
    step = math.gcd(*(size - low for size in sizes)) or 1
    width = step * -(-(span // step + 1) // most)
    counts = [0] * (span // width + 1)
    for size, count in sizes.items():
        counts[(size - low) // width] += count
    return [
        (low + n * width, low + (n + 1) * width - step, count) for n, count in enumerate(counts)
    ]
