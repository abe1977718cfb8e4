"""From a model and its shapes to an engine and its manifest."""

from __future__ import annotations

import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild import ownership
from trtbuild.api.inputs import files_read
from trtbuild.api.recipe import Recipe
from trtbuild.api.runner import Runner
from trtbuild.api.staging import staging_folder
from trtbuild.api.warming import polish_tiles, warm_kernels, warm_plans, with_compiled
from trtbuild.artifact.backends import choose, gpu_conflict
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import ENGINE_SUFFIXES
from trtbuild.errors import InputError, MachineError, suggest
from trtbuild.files import PathLike, replacing
from trtbuild.gpu.devices import find_gpu, survey
from trtbuild.options.build import BuildOptions
from trtbuild.options.builder import targets
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)

_MOST_IN_FP32 = 0.05


def build(
    model: PathLike,
    output: PathLike,
    options: BuildOptions | None = None,
    *,
    progress: Progress = silent,
    **changes: Any,
) -> Manifest:
    """Write a plan and its manifest beside it, or a bundle if `output` ends in .trtb.

    Each field of `BuildOptions` may also be given by keyword, and `check=False` for `no_check`.
    """
    model, output = Path(model), Path(output)
    options = _merge(options or BuildOptions(), changes)
    check_outputs(model, output, options)
    conflict = _conflict(options)
    if not options.number_format.levels and (unused := options.quantising_flags()):
        log.warning("only --precision int8 and fp8 use %s", " and ".join(unused))
    with staging_folder(model, output, options, progress) as staging, ExitStack() as stack:
        runner = None if conflict else _runner(options, stack)
        staged = staging.build(Recipe())
        if options.tune:
            from trtbuild.api.tune import tune

            staged = tune(staging, staged)
        if options.verify:
            from trtbuild.api.repair import repair

            staged = repair(staging, staged)
        if conflict is None:  # So that the engine is checked with the tiles that it will keep.
            warm_kernels(staging, staged)
            polish_tiles(staging, staged)
        if runner and staged.recipe.reference and staged.recipe.reference.answers:
            from trtbuild.api.engine_check import check_engine

            staged = check_engine(staging, staged, runner)
        if conflict is None:
            warm_plans(staging, staged)
        staged = with_compiled(staging, staged, conflict is None)
        manifest = replace(staged.manifest, sources=sources(model, output, options))
        if staged.graph and options.save_onnx:
            _keep_graph(staged.graph, Path(options.save_onnx))
        staged.write(output, manifest)
    if (manifest.fp32_share or 0) > _MOST_IN_FP32:
        log.warning(
            "%.0f%% of the model's multiply-adds stay in FP32; the first cause is: %s",
            100 * (manifest.fp32_share or 0),
            manifest.fp32_cause,
        )
    if conflict:
        log.warning("%s", conflict)
    return manifest


def _runner(options: BuildOptions, stack: ExitStack) -> Runner | None:
    """Start what will check the engine, if there are samples and a GPU. `--verify` does more."""
    gpu = find_gpu(options.device)
    if not (gpu and options.is_checked) or options.verify:
        return None
    backend = choose(options.backend, gpu)
    return stack.enter_context(Runner(backend.name, options.device, options.tf32))


def sources(model: Path, output: Path, options: BuildOptions) -> dict[str, str]:
    paths = {"model": model, "ranges": options.ranges}
    return {
        key: os.path.relpath(path, output.absolute().parent) for key, path in paths.items() if path
    }


def _merge(options: BuildOptions, changes: dict[str, Any]) -> BuildOptions:
    if "check" in changes:
        changes["no_check"] = not changes.pop("check")
    for name in changes:
        if name not in vars(options):
            raise InputError(f"build has no option '{name}'", hint=suggest(name, vars(options)))
    options = replace(options, **changes)
    if options.tune or options.verify:  # They read the samples more than once.
        once = {n: list(data) for n, data in vars(options).items() if isinstance(data, Iterator)}
        options = replace(options, **once)  # type: ignore[arg-type]
    return options


def _conflict(options: BuildOptions) -> MachineError | None:
    """Return why the engine will not run on this machine's GPU, or raise that if it must."""
    gpu, conflict = find_gpu(options.device), None
    if gpu:
        backend = choose(options.backend, gpu)
        built_for = targets(backend, options, gpu)
        conflict = gpu_conflict(backend, built_for, gpu, options.hardware_compatibility)
        if gpu.capability < options.number_format.capability and not options.targets:
            raise MachineError(
                f"{options.precision.upper()} needs {options.number_format.oldest} or later, "
                f"and this is {gpu}",
                hint="use --precision int8, or build for another GPU with --target",
            )
    if (options.tune or options.verify) and (conflict or not gpu):
        raise conflict or MachineError(
            f"--{'tune' if options.tune else 'verify'} needs an NVIDIA GPU",
            survey().problem,
            hint="leave it out, or build where the engine will run",
        )
    return conflict


def check_outputs(model: Path, output: Path, options: BuildOptions) -> None:
    if output.suffix.lower() not in ENGINE_SUFFIXES:
        raise InputError(
            f"cannot tell what to build from the name {output.name}",
            hint="end it in .engine or .plan for one plan, or in .trtb for a bundle",
        )
    check_files(model, output, options)


def check_files(model: Path, output: Path | None, options: BuildOptions) -> None:
    given = model, options.ranges, options.calib_ranges or options.calib, *options.plugin_libraries
    inputs = functools.partial(files_read, *given, data=[options.data, options.verify_data])
    others = (options.save_onnx, ownership.MODEL), (options.timing_cache, ownership.TIMING_CACHE)
    ownership.check_outputs([(output, ownership.ENGINE), *others], inputs())
    if options.dump_passes:
        ownership.check_dump(Path(options.dump_passes), (output, options.save_onnx), inputs())


def _keep_graph(graph: Path, target: Path) -> None:
    """Move the graph into place. Its weights, which nobody named, replace only our own."""
    files = sorted(graph.parent.iterdir(), reverse=True)  # Its external data first.
    targets = [target.with_name(file.name) for file in files]
    for data in targets[:-1]:
        ownership.require_ours(data, lambda path: path in files_read(target))
    with replacing(*targets) as staged_files:
        for file, staged in zip(files, staged_files, strict=True):
            shutil.move(file, staged)
