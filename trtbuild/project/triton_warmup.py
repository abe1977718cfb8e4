"""The shapes with which Triton warms a model up before it serves."""

from __future__ import annotations

import logging
from pathlib import Path

from trtbuild.artifact.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import Point, nearest_excesses
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)


def warmup_points(engine: Path, manifest: Manifest, count: int, ranges: Path | None) -> list[Point]:
    """Return each profile's opt, and the `count` commonest collected shapes that it can run."""
    points = [Point.at(profile, "opt") for profile in manifest.profiles]
    if ranges is None and "ranges" in manifest.sources:
        ranges = engine.parent / manifest.sources["ranges"]
        if not ranges.is_file():
            raise InputError(
                f"the range file of {engine} is not at {ranges}", hint="give it with --ranges"
            )
    collection = Collection.read(ranges) if ranges else None
    if ranges and collection and collection.statistics:
        collection.check_model(manifest.fingerprint.get("model", ""), ranges)
        counts = collection.statistics.counts()
        commonest = sorted(counts, key=lambda point: (-counts[point], point.sort_key()))
        runnable = (point for point in commonest if not nearest_excesses(manifest.profiles, point))
        points += [point for point in runnable if _has_data(point)][:count]
    else:
        log.warning(
            "only each profile's opt is warmed up, as no counts of shapes are known; "
            "give --ranges a file from `trtbuild collect`"
        )
    return [*filter(_has_data, dict.fromkeys(points))]


def _has_data(point: Point) -> bool:
    return all(0 not in shape for shape in point.shapes.values())
