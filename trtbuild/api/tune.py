"""Time the engine with and without our operators, region by region, and keep the faster."""

from __future__ import annotations

import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from trtbuild.api.bench import bench
from trtbuild.api.search import Search
from trtbuild.api.staging import StagedEngine, StagingFolder
from trtbuild.api.warming import warm_kernels
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Choice, Tuning
from trtbuild.calibration.picks import Picks
from trtbuild.errors import MachineError
from trtbuild.gpu.devices import require_gpu
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import Point, nearest_excesses

log = logging.getLogger(__name__)
_SHAPES = 3


def tune(staging: StagingFolder, first: StagedEngine) -> StagedEngine:
    manifest = first.manifest
    if manifest.regions and not (is_bundle(staging.output) or manifest.backend.has_plugins):
        raise MachineError(
            f"{manifest.backend} cannot put plugins in a plan, so --tune has nothing to choose",
            hint="build a bundle (.trtb)",
        )
    times: dict[frozenset[tuple[str, str]], float] = {}

    def timed(staged: StagedEngine) -> tuple[list[Choice], float]:
        regions = staged.manifest.regions or []
        if (fused := frozenset((r.family, r.node) for r in regions if r.fused)) not in times:
            warm_kernels(staging, staged)
            times[fused] = _time(staging, staged) if regions else 0.0
        return regions, times[fused]

    def trial(what: str, tuned: Mapping[str, bool]) -> tuple[list[Choice], float] | None:
        staging.progress(f"Tuning {what}", 0, None)
        try:  # With no samples, since only the engine that is kept need be checked.
            staged = staging.build(replace(first.recipe, tuned=tuned, picks=Picks()))
            try:
                return timed(staged)
            finally:
                shutil.rmtree(staged.name.parent, ignore_errors=True)
        except MachineError as error:
            log.warning("%s is not timed, as it fails the other way: %s", what, error.message)
            return None

    search = Search(trial, *timed(first))
    search.run()
    if not search.times:
        log.warning("--tune found no operator that can be done both ways")
    best = staging.build(replace(first.recipe, tuned=search.tuned)) if search.tuned else first
    gpu = str(require_gpu(staging.options.device))
    timings = {name: Tuning(gpu, *pair) for name, pair in search.times.items()}
    return replace(best, manifest=replace(best.manifest, tuning=timings or None))


def _time(staging: StagingFolder, staged: StagedEngine) -> float:
    """Return a call's microseconds, weighted over the commonest shapes."""
    manifest, options = staged.manifest, staging.options
    statistics = staged.recipe.collection and staged.recipe.collection.statistics
    counts = statistics.counts() if statistics else Counter[Point]()
    held = [p for p, _ in counts.most_common() if not nearest_excesses(manifest.profiles, p)]
    points = held[:_SHAPES] or [Point.at(profile, "opt") for profile in manifest.profiles]
    result = bench(
        staged.path,
        options.samples() or [synthesise(manifest.inputs, point) for point in points],
        iterations=100,
        shapes=_SHAPES,
        device=options.device,
        plugin_libraries=options.plugin_libraries,
    )
    weights = [counts[Point(timing.shapes)] or 1 for timing in result.timings]
    total = sum(timing.device.p50 * n for timing, n in zip(result.timings, weights, strict=True))
    return round(total / sum(weights), 1)
