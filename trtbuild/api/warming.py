"""Do at build time what loading would do, and store the results in the engine."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace

from trtbuild.api.staging import StagedEngine, StagingFolder
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Compiled, KernelUse, Manifest
from trtbuild.artifact.segments import KernelSegment, PlanSegment
from trtbuild.errors import InputError, MachineError
from trtbuild.files import os_error
from trtbuild.gpu.devices import find_gpu
from trtbuild.shapes.ranges import Point

log = logging.getLogger(__name__)

_MANY, _POLISHING_SECONDS = 16, 3.0
_PROCESSORS = {75: 40, 80: 108, 90: 132}
"""Of the commonest GPU of an architecture, by which tiles are estimated. Others count as 84."""


def _uses(manifest: Manifest) -> list[KernelUse]:
    return [*(manifest.kernels or ()), *(manifest.warm or ())]


def warm_kernels(staging: StagingFolder, staged: StagedEngine) -> dict[str, list[str]]:
    """Compile and time on this GPU what the collected shapes need, and return the choices."""
    if not (uses := _uses(staged.manifest)) or not find_gpu(staging.options.device):
        return {}
    from trtbuild.gpu.driver import Context
    from trtbuild.plugins import tuning
    from trtbuild.runtime.warming import problems_of

    with Context(staging.options.device):
        tuning.prepare(problems := problems_of(staged.manifest, uses), staging.progress)
        return tuning.choices_for(problems)


def polish_tiles(staging: StagingFolder, staged: StagedEngine) -> None:
    """Choose again among the tiles at opt, in the whole model, if that is many kernels of ours."""
    manifest = staged.manifest
    is_ours = all(isinstance(s, KernelSegment) and not s.waits for s in manifest.segments)
    if not (is_ours and len(manifest.segments) >= _MANY and find_gpu(staging.options.device)):
        return
    from trtbuild.runtime.gpu_session import GpuSession
    from trtbuild.shapes.feeds import synthesise

    staging.progress("Timing tiles in the whole model", 0, None)
    samples = staged.recipe.reference.samples if staged.recipe.reference else []
    try:
        point = Point.at(manifest.profiles[0], "opt")
        feed = synthesise(manifest.inputs, point, samples[-1].feed if samples else None)
        with GpuSession(staged.path, device=staging.options.device) as session:
            session._polish(feed, _POLISHING_SECONDS)
    except InputError as error:  # The model refuses made-up data.
        log.info("tiles are timed only by themselves, as %s", error.message)


def warm_plans(staging: StagingFolder, staged: StagedEngine) -> None:
    """Have TensorRT-RTX compile for the collected shapes that a bundle's check has not run."""
    manifest, options, reference = staged.manifest, staging.options, staged.recipe.reference
    plans = [each for each in manifest.segments if isinstance(each, PlanSegment)]
    if not (plans and is_bundle(staging.output) and manifest.backend.is_rtx):
        return
    if options.no_check or not find_gpu(options.device):
        return
    from trtbuild.api.runner import Runner
    from trtbuild.backend.uses import usual_points
    from trtbuild.shapes.feeds import synthesise

    points = usual_points(staged.recipe.collection, manifest.profiles)
    points = points or [Point.at(profile, "opt") for profile in manifest.profiles]
    if manifest.specialization == "none" or all(plan.sized_by_data for plan in plans):
        points = points[: not reference]  # One set of kernels serves every shape.
    samples = reference.samples if reference else []
    done = [{name: x.shape for name, x in s.feed.items()} for s in (*samples[:1], *samples[-1:])]
    like = samples[-1].feed if samples else None
    try:
        feeds = [synthesise(manifest.inputs, p, like) for p in points if p.shapes not in done]
    except InputError as error:
        feeds, why = [], error.message
    else:
        why = ""
    if feeds:
        staging.progress("Warming the plans", 0, None)
        libraries = list(options.plugin_libraries)
        with Runner(manifest.backend.name, options.device, options.tf32) as runner:
            settings = {"specialization": manifest.specialization, "plugin_libraries": libraries}
            why = runner.run(staged.path, feeds, options.check_seconds, **settings)[1] or ""
    if why:
        log.info("not every collected shape is warmed, as %s", why)


def with_compiled(
    staging: StagingFolder, staged: StagedEngine, suits_gpu: bool = True
) -> StagedEngine:
    """Return it with its tiles, and if it is a bundle with its cubins and runtime caches."""
    manifest, gpu = staged.manifest, find_gpu(staging.options.device) if suits_gpu else None
    tiles, entries = warm_kernels(staging, staged) if gpu else {}, dict[str, bytes]()
    if is_bundle(staging.output) and _uses(manifest):
        entries |= _cubins(staging, manifest, gpu is not None)
    if is_bundle(staging.output) and gpu:
        from trtbuild.runtime.kernel_cache import caches_on_disk

        entries |= caches_on_disk(manifest, gpu.target)
    files = [staged.name.with_name(f"compiled{number}") for number in range(len(entries))]
    try:
        for file, data in zip(files, entries.values(), strict=True):
            file.write_bytes(data)
    except OSError as error:
        raise os_error(f"write in {staging.folder}", error) from error
    compiled = [Compiled(n, hashlib.sha256(x).hexdigest(), len(x)) for n, x in entries.items()]
    manifest = replace(manifest, tiles=tiles or None, compiled=compiled or None, spare=None)
    staged.name.unlink(missing_ok=True)  # It was written without them.
    return replace(staged, files=[*staged.files, *files], manifest=manifest)


def _cubins(staging: StagingFolder, manifest: Manifest, has_gpu: bool) -> dict[str, bytes]:
    """Return those of every variant that is worth timing, and one for each of the other shapes."""
    if not (has_gpu or manifest.targets):
        return {}
    from trtbuild.gpu.driver import Context
    from trtbuild.plugins import cubins, tuning
    from trtbuild.plugins.compiler import Device, Program
    from trtbuild.plugins.kernel import current_device
    from trtbuild.runtime.warming import problem_of, problems_of

    def entries(device: Device, chosen: Iterable[Program] = ()) -> dict[str, bytes]:
        timed = (tuning.rivals(problem_of(use), device) for use in _uses(manifest))
        programs = dict.fromkeys(itertools.chain(chosen, *timed))
        for use in manifest.spare or ():
            with contextlib.suppress(InputError):  # The model may not run at those shapes.
                if programs.keys().isdisjoint(own := tuning.rivals(problem_of(use), device)):
                    programs[own[0]] = None
        cubins.compile_all(jobs := [(p, device.architecture) for p in programs], staging.progress)
        return dict(cubins.entry(*job) for job in jobs)

    found, targets = dict[str, bytes](), {int(t.removeprefix("sm")) for t in manifest.targets}
    if has_gpu:
        with Context(staging.options.device):
            device, problems = current_device(), problems_of(manifest, _uses(manifest))
            found |= entries(device, [tuning.contenders(problem)[0] for problem in problems])
        targets.discard(device.architecture)
    for target in sorted(targets):
        try:
            found |= entries(Device(target, _PROCESSORS.get(target, 84)))
        except MachineError as error:
            log.warning("loading on sm%d will compile kernels, as %s", target, error.message)
    return found
