"""Range files as data: joined, compared, and checked against samples."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trtbuild.errors import InputError
from trtbuild.shapes.ranges import (
    Corner,
    Excess,
    Point,
    Range,
    Ranges,
    larger,
    nearest_excesses,
    typical,
)
from trtbuild.shapes.statistics import FORMAT, Collection, Statistics, to_bins

log = logging.getLogger(__name__)


def of_inputs(counts: Mapping[Point, int], model_digest: str) -> Collection:
    """Return the collection of a model's inputs alone."""
    points = [typical(counts), *counts]
    ranges = {
        name: functools.reduce(Range.widened, (point.range_of(name) for point in points))
        for name in sorted(points[0].shapes)
    }
    return Collection(ranges, Statistics(FORMAT, model_digest, to_bins(counts)))


def merge(collections: Sequence[Collection]) -> Collection:
    """Merge collections, exactly for min, max and the inputs' opt, whatever their order."""
    known = [c.statistics for c in collections if c.statistics and c.statistics.histogram]
    if len({statistics.model_digest for statistics in known}) > 1:
        raise InputError(
            "the range files were collected on different models",
            hint="collect them on one model, or delete their statistics (the .json files)",
        )
    counts = sum((statistics.counts() for statistics in known), Counter[Point]())
    opt = typical(counts) if counts else None

    def precedence(collection: Collection) -> tuple[bool, int, str]:
        own = collection.statistics.counts() if collection.statistics else Counter[Point]()
        return not own or typical(own) != opt, -own.total(), repr(sorted(collection.ranges.items()))

    records: dict[str, list[Range]] = {}
    for collection in sorted(collections, key=precedence):
        for name, bounds in collection.ranges.items():
            records.setdefault(name, []).append(bounds)
    ranges: Ranges = {}
    for name, found in sorted(records.items()):
        found = [opt.range_of(name), *found] if opt and name in opt.shapes else found
        usable = [bounds for bounds in found if bounds.is_regular()] or found[:1]
        ranks = {len(b.max) for b in usable}, {len(b.values.max) for b in usable if b.values}
        if max(map(len, ranks)) > 1:
            log.warning("%s has no range, because its rank differs between the files", name)
        else:
            ranges[name] = functools.reduce(Range.widened, usable)
    if not known:
        return Collection(ranges)
    if len(known) < len(collections):
        log.warning("some files have no statistics, so opt and magnitudes come from the others")
    magnitudes = functools.reduce(larger, (each.magnitudes for each in known), dict[str, float]())
    measured = sum(statistics.measured_samples for statistics in known)
    joined = replace(known[0], histogram=to_bins(counts), measured_samples=measured)
    joined = replace(joined, magnitudes=magnitudes, calibration=None)
    if not (calibrations := [c.calibration() for c in collections if c.calibration]):
        return Collection(ranges, joined)
    from trtbuild.shapes.calibration import merged  # It imports NumPy.

    if len(calibrations) < len(collections):
        log.warning("some files have no calibration, so it comes from the others")
    whole = merged(calibrations)
    return Collection(ranges, joined, lambda: whole)


@dataclass(frozen=True)
class Change:
    name: str
    before: Range | None
    after: Range | None


def diff(before: Ranges, after: Ranges) -> list[Change]:
    pairs = ((name, before.get(name), after.get(name)) for name in sorted({*before, *after}))
    return [Change(name, old, new) for name, old, new in pairs if old != new]


@dataclass(frozen=True)
class Shortfall:
    input: str
    axis: int
    bound: Corner
    limit: int
    furthest: int
    samples: int
    is_value: bool


@dataclass(frozen=True)
class Cover:
    samples: int
    outside: int
    shortfalls: list[Shortfall]

    def __bool__(self) -> bool:
        return not self.outside


def cover(profiles: Sequence[Ranges], counts: Mapping[Point, int]) -> Cover:
    outside, found = 0, dict[Excess, Counter[int]]()
    for point, count in counts.items():
        beyond = nearest_excesses(profiles, point)
        outside += count * bool(beyond)
        for excess in beyond:
            found.setdefault(replace(excess, size=0), Counter())[excess.size] += count
    shortfalls = [
        Shortfall(
            e.name,
            e.index,
            e.corner,
            e.bound,
            (max if e.corner == "max" else min)(sizes),
            sizes.total(),
            e.is_value,
        )
        for e, sizes in found.items()
    ]
    return Cover(sum(counts.values()), outside, sorted(shortfalls, key=lambda s: -s.samples))
