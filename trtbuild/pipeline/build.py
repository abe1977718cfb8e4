"""From a model and its shapes to an engine and its manifest."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild.engine.backends import Backend, choose, gpu_conflict
from trtbuild.engine.builder import Builder
from trtbuild.engine.bundle import is_bundle, write_bundle
from trtbuild.engine.manifest import ENGINE_SUFFIXES, Manifest
from trtbuild.errors import InputError, suggest
from trtbuild.files import PathLike, check_writable, replacing, sidecar
from trtbuild.gpu.devices import Gpu, find_gpu
from trtbuild.pipeline.options import BuildOptions
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)


def build(
    model: PathLike,
    output: PathLike,
    options: BuildOptions | None = None,
    *,
    progress: Progress = silent,
    **changes: Any,
) -> Manifest:
    """Write a plan and its manifest beside it, or a bundle if `output` ends in .trtb.

    Each field of `BuildOptions` may also be given by keyword.
    """
    output = Path(output)
    options = _merge(options or BuildOptions(), changes)
    _check_outputs(Path(model), output, options)
    gpu = find_gpu(options.device)
    backend = choose(options.backend, gpu)
    options.check(backend)
    with Builder(backend, progress, options.device, tf32=options.tf32) as builder:
        # Imported here, so that TensorRT and ONNX load side by side.
        from trtbuild.pipeline.assemble import assemble

        manifest, files = assemble(Path(model), output, options, builder, progress)
        folder = output.absolute().parent
        paths = {"model": model, "ranges": options.ranges}
        sources = {key: os.path.relpath(path, folder) for key, path in paths.items() if path}
        manifest = replace(manifest, sources=sources, targets=_targets(backend, options, gpu))
        _write(output, manifest, files)
    if gpu and (
        error := gpu_conflict(backend, manifest.targets, gpu, options.hardware_compatibility)
    ):
        log.warning("%s", error)
    return manifest


def _merge(options: BuildOptions, changes: dict[str, Any]) -> BuildOptions:
    for name in changes:
        if name not in vars(options):
            raise InputError(f"build has no option '{name}'", hint=suggest(name, vars(options)))
    return replace(options, **changes)


def _check_outputs(model: Path, output: Path, options: BuildOptions) -> None:
    if output.suffix.lower() not in ENGINE_SUFFIXES:
        raise InputError(
            f"cannot tell what to build from the name {output.name}",
            hint="end it in .engine or .plan for one plan, or in .trtb for a bundle",
        )
    check_writable(output)
    if options.save_onnx:
        check_writable(Path(options.save_onnx))
        if Path(options.save_onnx).resolve() in (model.resolve(), output.resolve()):
            raise InputError(
                f"--save-onnx would overwrite {options.save_onnx}", hint="name another file"
            )


def _write(output: Path, manifest: Manifest, files: list[Path]) -> None:
    if is_bundle(output):
        kinds = [segment.kind for segment in manifest.segments]
        return write_bundle(output, manifest.to_json(), list(zip(kinds, files, strict=True)))
    with replacing(output, sidecar(output)) as (engine_draft, manifest_draft):
        shutil.move(files[0], engine_draft)
        manifest_draft.write_bytes(manifest.to_json().encode())
    return None


def _targets(backend: Backend, options: BuildOptions, gpu: Gpu | None) -> tuple[str, ...]:
    return tuple(options.targets) if backend.is_rtx or gpu is None else (gpu.target,)
