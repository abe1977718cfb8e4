"""Fold observations, and any earlier collection, into ranges and statistics."""

from __future__ import annotations

import copy
import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from trtbuild.calibration.probe import Observation
from trtbuild.shapes.ranges import Point, Range, Ranges, Shape, typical
from trtbuild.shapes.statistics import FORMAT, Collection, Statistics, to_bins

log = logging.getLogger(__name__)


class Tally:
    """The ranges so far, in memory that grows with the distinct points, not the samples."""

    def __init__(self) -> None:
        self.counts: Counter[Point] = Counter()
        self._ranges: Ranges = {}
        self._unranked: set[str] = set()
        self._magnitudes: dict[str, float] = {}
        self._measured = 0
        # For each point, one sample's shapes, in case that point turns out to be the opt.
        self._examples: dict[Point, tuple[int, bytes]] = {}

    def has_any(self) -> bool:
        return bool(self._examples)

    def add(self, point: Point, seen: Observation, ticket: int) -> None:
        """Add a sample. Of those at one point, the lowest `ticket` gives opt."""
        for name, shape in seen.shapes.items():
            values = Range.exactly(point.values[name]) if name in point.values else None
            known = self._ranges.get(name)
            if values or not known or shape != known.opt:
                self._widen(name, Range.exactly(shape, values))
        for name, span in seen.spans.items():
            self._widen(name, span)
        self._raise(seen.magnitudes or {}, seen.magnitudes is not None)
        if point not in self._examples or ticket < self._examples[point][0]:
            packed = zlib.compress(json.dumps([*map(seen.shapes.get, self._ranges)]).encode())
            self._examples[point] = ticket, packed

    def _widen(self, name: str, bounds: Range) -> None:
        known = self._ranges.setdefault(name, bounds)
        if len(known.min) == len(bounds.min):
            self._ranges[name] = known.widened(bounds)
        else:
            self._unranked.add(name)

    def _raise(self, magnitudes: dict[str, float], samples: int) -> None:
        self._measured += samples
        for name, magnitude in magnitudes.items():
            self._magnitudes[name] = max(magnitude, self._magnitudes.get(name, 0.0))

    def finish(
        self, digest: str, earlier: Collection | None, probe: Callable[[Point], Observation]
    ) -> Collection:
        """Return the collection. `probe` gives shapes at an opt that only `earlier` met."""
        snapshot = copy.copy(self)
        vars(snapshot).update({name: copy.copy(part) for name, part in vars(self).items()})
        return snapshot._finish(digest, earlier, probe)

    def _finish(
        self, digest: str, earlier: Collection | None, probe: Callable[[Point], Observation]
    ) -> Collection:
        self.counts = Counter({p: n for p, n in self.counts.items() if p in self._examples})
        known: dict[Point, dict[str, Shape]] = {}
        if earlier:
            for name, bounds in earlier.ranges.items():
                if name in self._ranges and bounds.is_regular():
                    self._widen(name, bounds)
            if (before := earlier.statistics) and before.histogram:
                self.counts.update(before.counts())
                self._raise(before.magnitudes, before.measured_samples)
                known[typical(before.counts())] = {n: r.opt for n, r in earlier.ranges.items()}
        point = typical(self.counts)
        if point in self._examples:
            shapes = json.loads(zlib.decompress(self._examples[point][1]))
            pairs = zip(self._ranges, shapes, strict=False)
            opts = {name: tuple(shape) for name, shape in pairs if shape is not None}
        else:
            opts = known.get(point) or probe(point).shapes

        ranges = dict(earlier.ranges) if earlier else {}
        for name, bounds in self._ranges.items():
            opt = opts.get(name) or _middle(bounds)
            if name in self._unranked or len(opt) != len(bounds.opt):
                log.warning("%s has no range, because its rank differs between samples", name)
                ranges.pop(name, None)
                continue
            if bounds.min != bounds.max:  # Then it is no shape tensor.
                bounds = replace(bounds, values=None)
            values = bounds.values
            if values and name in point.values:
                values = replace(values, opt=point.values[name])
            elif values:
                values = replace(values, opt=_middle(values))
            ranges[name] = Range.exactly(opt, values).widened(bounds)
        magnitudes = dict(sorted(self._magnitudes.items()))
        statistics = Statistics(FORMAT, digest, to_bins(self.counts), magnitudes, self._measured)
        return Collection(dict(sorted(ranges.items())), statistics)


def _middle(bounds: Range) -> Shape:
    """Return an opt that the order of the samples cannot change."""
    return tuple((low + high + 1) // 2 for low, high in zip(bounds.min, bounds.max, strict=True))
