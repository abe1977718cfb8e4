"""Accept an engine only once it passes, trying the known remedies on the way."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from trtbuild.api.bisect import bisect_engine
from trtbuild.api.staging import StagedEngine, StagingFolder
from trtbuild.api.verify import Verification, verify
from trtbuild.artifact.manifest import Verified
from trtbuild.errors import CheckError
from trtbuild.gpu.devices import require_gpu
from trtbuild.runtime.session import Specialization
from trtbuild.shapes.feeds import Feed

log = logging.getLogger(__name__)
_ATTEMPTS = 4


@dataclass(frozen=True)
class Failure:
    faults: list[str]
    feed: Feed
    tolerance: float


Check = Callable[[StagedEngine, Specialization | None], Failure | None]


def repair(staging: StagingFolder, staged: StagedEngine) -> StagedEngine:
    options, results = staging.options, list[Verification]()

    def check(staged: StagedEngine, specialization: Specialization | None) -> Failure | None:
        result = verify(
            staged.path,
            options.samples(options.verify_data),
            model=staging.model,
            tolerance=options.tolerance,
            device=options.device,
            specialization=specialization,
            plugin_libraries=options.plugin_libraries,
            progress=staging.progress,
        )
        results[:], feed = [result], result.first_failure
        return None if feed is None else Failure(result.faults(), feed, result.tolerance)

    hint = "build without --verify and run `verify --bisect`; or try another --precision"
    (staged, remedies), (result,) = remedied(staging, staged, check, hint), results
    worst = max((d.error for case in result.cases for d in case.outputs.values()), default=0.0)
    gpu = str(require_gpu(options.device))
    verified = Verified(gpu, len(result.cases), result.tolerance, worst, remedies)
    return replace(staged, manifest=replace(staged.manifest, verified=verified))


def remedied(
    staging: StagingFolder, staged: StagedEngine, check: Check, hint: str
) -> tuple[StagedEngine, list[str]]:
    """Return an engine that passes, and the remedies that it took."""
    tuning, tried = staged.manifest.tuning, list[str]()
    specialization: Specialization | None = None
    for left in range(_ATTEMPTS, -1, -1):
        if not (failure := check(staged, None)):
            break
        log.warning("the engine does not pass: %s", failure.faults[0])
        if staged.manifest.backend.is_rtx:
            tried.append("no shape specialisation")
            if not (failure := check(staged, "none")):
                specialization = "none"
                break
        if (
            not staging.options.number_format.is_reduced
            or len(staged.recipe.repaired) > 64
            or not left
        ):
            break
        found = bisect_engine(staging, staged.recipe, failure.feed, failure.tolerance, "none")
        fresh = [
            name for name in (found.around if found else ()) if name not in staged.recipe.repaired
        ]
        if not found or not fresh:
            break
        tried.append(f"FP32 around {found.node}")
        staged = staging.build(replace(staged.recipe, repaired=[*staged.recipe.repaired, *fresh]))
    if failure:
        raise CheckError(
            "the engine does not pass, so it is not written",
            *failure.faults[:5],
            *(f"tried: {remedy}" for remedy in dict.fromkeys(tried)),
            hint=hint,
        )
    remedies = [remedy for remedy in tried if remedy.startswith("FP32")]
    remedies += ["no shape specialisation"] if specialization else []
    manifest = replace(staged.manifest, specialization=specialization, tuning=tuning)
    return replace(staged, manifest=manifest), remedies
