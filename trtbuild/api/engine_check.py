"""Run the engine on the smallest and the largest of the samples that the graph was checked on.

Each further shape would cost its kernels' compilation, and two show a fault of a later shape.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from trtbuild.api.graph_check import excuse, joined
from trtbuild.api.repair import Failure, remedied
from trtbuild.api.runner import Runner
from trtbuild.api.staging import StagedEngine, StagingFolder
from trtbuild.artifact.manifest import Checked
from trtbuild.gpu.devices import require_gpu
from trtbuild.runtime.session import Specialization

log = logging.getLogger(__name__)


def check_engine(staging: StagingFolder, staged: StagedEngine, runner: Runner) -> StagedEngine:
    """Return it, or a repaired one, with what was found in its manifest."""
    options, latest = staging.options, list[tuple[Checked, str | None]]()

    def check(staged: StagedEngine, specialization: Specialization | None) -> Failure | None:
        staging.progress("Checking the engine", 0, None)
        reference, checked = staged.recipe.reference, staged.manifest.checked
        assert reference is not None and checked is not None
        numbers = sorted({0, len(reference.answers) - 1})
        feeds = [reference.samples[number].feed for number in numbers]
        results, why = runner.run(
            staged.path,
            feeds,
            options.check_seconds,
            specialization=specialization,
            plugin_libraries=list(options.plugin_libraries),
        )
        verdicts = [
            reference.judge(numbers[n // 2], x, rounds=True, resizes=True)
            for n, x in enumerate(results)
        ]
        verdict = joined(verdicts)
        notes = [*checked.unchecked, *reference.notes, *map(excuse, sorted(verdict.excused))]
        notes += [f"the engine{' on further samples' if results else ''}, as {why}"] if why else []
        gpu = str(require_gpu(options.device)) if results else None
        found = replace(checked, unchecked=list(dict.fromkeys(notes)))
        latest[:] = [(replace(found, gpu=gpu, gpu_error=verdict.error if gpu else None), why)]
        failing = next((feeds[n // 2] for n, each in enumerate(verdicts) if each.faults), None)
        faults = list(dict.fromkeys(verdict.faults))
        return None if failing is None else Failure(faults, failing, reference.tolerance)

    other = (
        "another --precision"
        if options.number_format.is_reduced or options.is_exact
        else "--no-tf32"
    )
    hint = f"try {other}; raise --tolerance; or build with --no-check, and run `verify --bisect`"
    staged, remedies = remedied(staging, staged, check, hint)
    checked, why = latest[0]
    if why:
        log.warning("the engine is not checked on every sample, as %s", why)
    checked = replace(checked, remedies=remedies)
    return replace(staged, manifest=replace(staged.manifest, checked=checked))
