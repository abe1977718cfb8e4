"""`build --verify`: accept an engine only once it passes, trying the known remedies on the way."""

from __future__ import annotations

import logging
from dataclasses import replace

from trtbuild.engine.manifest import Verified
from trtbuild.errors import CheckError
from trtbuild.gpu.devices import require_gpu
from trtbuild.pipeline.bisect import bisect_engine
from trtbuild.pipeline.draft import Draft, Workshop
from trtbuild.pipeline.verify import Verification, verify
from trtbuild.runtime.session import Specialization

log = logging.getLogger(__name__)
_WIDENINGS = 4


def repair(shop: Workshop, draft: Draft) -> Draft:
    options, tuning, tried = shop.options, draft.manifest.tuning, list[str]()

    def check(specialization: Specialization | None) -> Verification:
        return verify(
            draft.path,
            options.samples(options.verify_data),
            model=shop.model,
            tolerance=options.tolerance,
            device=options.device,
            specialization=specialization,
            plugin_libraries=options.plugin_libraries,
            progress=shop.progress,
        )

    specialization: Specialization | None = None
    for _ in range(_WIDENINGS + 1):
        if result := check(None):
            break
        log.warning("the engine does not pass: %s", result.faults()[0])
        if draft.manifest.backend.is_rtx:
            tried.append("no shape specialisation")
            if result := check("none"):
                specialization = "none"
                break
        if options.precision == "fp32" or len(draft.recipe.repaired) > 64:
            break
        assert result.first_failure is not None
        found = bisect_engine(shop, draft.recipe, result.first_failure, result.tolerance, "none")
        fresh = [
            name for name in (found.around if found else ()) if name not in draft.recipe.repaired
        ]
        if not found or not fresh:
            break
        tried.append(f"FP32 around {found.node}")
        draft = shop.draft(replace(draft.recipe, repaired=[*draft.recipe.repaired, *fresh]))
    if not result:
        raise CheckError(
            "the engine does not pass, so it is not written",
            *result.faults()[:5],
            *(f"tried: {remedy}" for remedy in dict.fromkeys(tried)),
            hint="build without --verify and run `verify --bisect`; or try another --precision",
        )
    remedies = [remedy for remedy in tried if remedy.startswith("FP32")]
    remedies += ["no shape specialisation"] if specialization else []
    worst = max((d.error for case in result.cases for d in case.outputs.values()), default=0.0)
    gpu = str(require_gpu(options.device))
    verified = Verified(gpu, len(result.cases), result.tolerance, worst, remedies)
    changes = replace(
        draft.manifest, verified=verified, specialization=specialization, tuning=tuning
    )
    return replace(draft, manifest=changes)
