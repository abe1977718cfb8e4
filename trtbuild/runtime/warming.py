"""Make an engine's kernels ready before its first call, from what it stores if that serves."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence

from trtbuild.artifact.manifest import KernelUse, Manifest
from trtbuild.plugins import catalogue, cubins, tuning
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.kernel import Kernel, current_device
from trtbuild.plugins.timing import l2_bytes
from trtbuild.progress import Progress

log = logging.getLogger(__name__)


@functools.cache
def _room(device: Device) -> int:
    return l2_bytes()


def cold_inputs(weights: Sequence[int], all_weights: int) -> tuple[int, ...]:
    """Return a kernel's weights, unless the whole model's stay in L2 from one call to the next."""
    return tuple(weights) if all_weights > _room(current_device()) // 2 else ()


def problem_of(use: KernelUse) -> tuning.Problem:
    return tuning.Problem(catalogue.create(use.operator, use.attributes), *use.tensors())


def problems_of(manifest: Manifest, uses: Iterable[KernelUse] | None) -> list[tuning.Problem]:
    """Return them as the current GPU will meet them."""
    is_plan = manifest.segments[0].inputs is None  # A plugin cannot tell which inputs are weights.
    size = 0 if is_plan else manifest.weight_bytes
    return [
        problem_of(use)._replace(cold=cold_inputs(use.weights or (), size)) for use in uses or ()
    ]


def prepare_kernels(
    manifest: Manifest, progress: Progress, compiled: Mapping[str, bytes] | None = None
) -> None:
    """Load, in the current context, what the engine's collected shapes need.

    What is not stored is compiled, and timed only for the profiles' opt.
    """
    cubins.offer(compiled or {})
    tuning.offer(manifest.tiles or {})
    at_opt, others = (problems_of(manifest, uses) for uses in (manifest.kernels, manifest.warm))
    architecture, stored = current_device().architecture, manifest.compiled or ()
    wanted = {program for problem in at_opt for program in tuning.contenders(problem)}
    missing = sum(not cubins.is_at_hand(program, architecture) for program in wanted)
    if missing and (names := [e.name for e in stored if e.name.endswith(cubins.SUFFIX)]):
        is_for_it = any(name.endswith(f"-sm{architecture}{cubins.SUFFIX}") for name in names)
        log.warning(
            "compiling %d kernels, as those in the bundle are %s; build it here to store them",
            missing,
            "damaged, or for other sources or tiles" if is_for_it else "for another GPU",
        )
    tuning.prepare(at_opt, progress)
    problems = [*at_opt, *others]
    programs = [*map(tuning.quickly, problems)]
    tuning.compile_all(programs, progress)
    for (operator, inputs, outputs, _), program in zip(problems, programs, strict=True):
        Kernel(operator, inputs, outputs, program)
