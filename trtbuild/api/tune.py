"""Time each family of our operators against the engine without it, and keep the faster."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace

from trtbuild.api.bench import bench
from trtbuild.api.staging import StagedEngine, StagingFolder
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Tuning
from trtbuild.errors import MachineError
from trtbuild.plugins import FUSIONS
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import Point, nearest_excesses

log = logging.getLogger(__name__)
_SHAPES = 3


def tune(staging: StagingFolder, best: StagedEngine) -> StagedEngine:
    manifest, timings = best.manifest, dict[str, Tuning]()
    families = [f for f in FUSIONS if manifest.fusions[f] or f in (manifest.coverage or {})]
    if families and not (is_bundle(staging.output) or manifest.backend.has_plugins):
        raise MachineError(
            f"{manifest.backend} cannot put plugins in a plan, so --tune has nothing to choose",
            hint="build a bundle (.trtb)",
        )
    gpu, fastest = _time(staging, best) if families else ("", 0.0)
    for family in families:
        staging.progress(f"Tuning {family}", 0, None)
        is_used = bool(best.manifest.fusions[family])
        try:
            other = staging.build(
                replace(best.recipe, tuned={**best.recipe.tuned, family: not is_used})
            )
        except MachineError as error:
            log.warning(
                "%s is not timed, as it does not build the other way: %s", family, error.message
            )
            continue
        if other.manifest.fusions[family] != best.manifest.fusions[family]:
            _, time = _time(staging, other)
            timings[family] = Tuning(gpu, *((fastest, time) if is_used else (time, fastest)))
            best, fastest = (other, time) if time < fastest else (best, fastest)
    if not timings:
        log.warning("--tune found no operator that can be done both ways")
    return replace(best, manifest=replace(best.manifest, tuning=timings or None))


def _time(staging: StagingFolder, staged: StagedEngine) -> tuple[str, float]:
    """Return the GPU, and a call's microseconds, weighted over the commonest shapes."""
    manifest, options = staged.manifest, staging.options
    statistics = staged.recipe.collection and staged.recipe.collection.statistics
    counts = statistics.counts() if statistics else Counter[Point]()
    held = [p for p, _ in counts.most_common() if not nearest_excesses(manifest.profiles, p)]
    points = held[:_SHAPES] or [Point.at(profile, "opt") for profile in manifest.profiles]
    result = bench(
        staged.path,
        options.samples() or [synthesise(manifest.inputs, point) for point in points],
        iterations=50,
        shapes=_SHAPES,
        device=options.device,
        plugin_libraries=options.plugin_libraries,
    )
    weights = [counts[Point(timing.shapes)] or 1 for timing in result.timings]
    total = sum(timing.device.p50 * n for timing, n in zip(result.timings, weights, strict=True))
    return result.gpu, round(total / sum(weights), 1)
