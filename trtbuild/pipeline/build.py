"""From a model and its shapes to an engine and its manifest."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtbuild.engine.backends import Backend, choose, gpu_conflict
from trtbuild.engine.builder import Builder
from trtbuild.engine.manifest import ENGINE_SUFFIXES, FORMAT, Manifest, Segment
from trtbuild.errors import InputError, MachineError, suggest
from trtbuild.files import PathLike, check_writable, file_digest, replacing, sidecar
from trtbuild.gpu.devices import Gpu, find_gpu
from trtbuild.pipeline.options import BuildOptions
from trtbuild.progress import Progress, silent
from trtbuild.shapes.signature import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)


def build(
    model: PathLike,
    output: PathLike,
    options: BuildOptions | None = None,
    *,
    progress: Progress = silent,
    **changes: Any,
) -> Manifest:
    """Write the engine `output`, and its manifest beside it.

    Each field of `BuildOptions` may also be given by keyword.
    """
    output = Path(output)
    options = _merge(options or BuildOptions(), changes)
    _check_outputs(Path(model), output, options)
    gpu = find_gpu(options.device)
    backend = choose(options.backend, gpu)
    options.check(backend)
    with Builder(backend, progress, options.device) as builder:
        manifest, plan = _build(Path(model), options, builder, gpu, progress)
        folder = output.absolute().parent
        paths = {"model": model, "ranges": options.ranges}
        sources = {key: os.path.relpath(path, folder) for key, path in paths.items() if path}
        manifest = replace(manifest, sources=sources)
        with replacing(output, sidecar(output)) as (engine_draft, manifest_draft):
            shutil.move(plan, engine_draft)
            manifest_draft.write_bytes(manifest.to_json().encode())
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
            hint=f"end it in {' or '.join(ENGINE_SUFFIXES[:2])}",
        )
    check_writable(output)
    if options.save_onnx:
        check_writable(Path(options.save_onnx))
        if Path(options.save_onnx).resolve() in (model.resolve(), output.resolve()):
            raise InputError(
                f"--save-onnx would overwrite {options.save_onnx}", hint="name another file"
            )


def _build(
    path: Path, options: BuildOptions, builder: Builder, gpu: Gpu | None, progress: Progress
) -> tuple[Manifest, Path]:
    # Imported here, so that TensorRT and ONNX load side by side.
    from trtbuild.model.load import load_model
    from trtbuild.model.save import save_model
    from trtbuild.model.structure import signature
    from trtbuild.pipeline.prepare import prepare
    from trtbuild.pipeline.shaping import settle_shapes

    progress("Loading the model", 0, None)
    model = load_model(path)
    shaping = settle_shapes(model, options, progress)
    prepared = prepare(model.ir, shaping, options, progress)
    progress("Parsing", 0, None)
    _check_support(prepared.model, builder)
    plan, dtypes = builder.build(prepared.model, [shaping.profile], options.settings())
    if options.save_onnx:
        save_model(prepared.model, Path(options.save_onnx))
    graph = prepared.model.graph
    manifest = Manifest(
        format=FORMAT,
        backend=builder.backend,
        precision=options.precision,
        inputs=_as_built(signature(graph.inputs), dtypes),
        outputs=_as_built(signature(graph.outputs), dtypes),
        profiles=[shaping.profile],
        segments=[Segment("tensorrt", file_digest(plan), plan.stat().st_size)],
        targets=_targets(builder.backend, options, gpu),
        kept_in_fp32=prepared.kept_in_fp32,
        options=options.recorded(),
        fingerprint={"model": model.digest},
    )
    return manifest, plan


def _check_support(model: ir.Model, builder: Builder) -> None:
    from trtbuild.graph.support import unsupported_nodes
    from trtbuild.model.structure import describe

    if faults := unsupported_nodes(model, builder):
        order = [node for node in (None, *model.graph) if node in faults]
        raise MachineError(
            f"{builder.backend} cannot build {len(faults)} of the model's nodes",
            *(f"{describe(node) if node else 'the graph'}: {faults[node]}" for node in order),
            hint="export the model without them",
        )


def _as_built(specs: list[TensorSpec], dtypes: dict[str, str]) -> list[TensorSpec]:
    built = [replace(spec, dtype=dtypes.get(spec.name, spec.dtype)) for spec in specs]
    for before, after in zip(specs, built, strict=True):
        if before.dtype not in (after.dtype, "unknown"):
            log.warning("TensorRT has no %s, so %s is %s", before.dtype, after.name, after.dtype)
    return built


def _targets(backend: Backend, options: BuildOptions, gpu: Gpu | None) -> tuple[str, ...]:
    return tuple(options.targets) if backend.is_rtx or gpu is None else (gpu.target,)
