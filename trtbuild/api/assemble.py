"""The steps of a build between the model's file and the engine's, with the builder running."""

from __future__ import annotations

import functools
import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtbuild.api.graph_check import GraphCheck
from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import settle_shapes
from trtbuild.artifact import fingerprint
from trtbuild.artifact.bundle import SUFFIX, is_bundle
from trtbuild.artifact.manifest import FORMAT, FUSIONS, Manifest
from trtbuild.backend.builder import Builder
from trtbuild.backend.segments import Faults, build_bundle, build_plan, explained, kernel_uses
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.batching import why_not_batched
from trtbuild.compiler.analysis.outputs import output_specs
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.compiler.partition.padded_outputs import leave_padded
from trtbuild.compiler.passes.faults.table import faulty_nodes
from trtbuild.compiler.pipeline import prepare
from trtbuild.compiler.policy import Choice, count_fusions
from trtbuild.errors import MachineError
from trtbuild.model.dependence import detection_outputs
from trtbuild.model.edit import Editor, clone, expose
from trtbuild.model.load import load_model
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.model.save import save_model
from trtbuild.model.structure import all_nodes, describe, op, signature
from trtbuild.options import BuildOptions
from trtbuild.progress import Progress
from trtbuild.runtime.session import APPENDED_NMS
from trtbuild.shapes.distributions import distributions
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)

_LISTED = 30


def assemble(
    path: Path,
    output: Path,
    options: BuildOptions,
    recipe: Recipe,
    builder: Builder,
    progress: Progress,
) -> tuple[Manifest, list[Path], Recipe]:
    """The manifest, the segments' files in the builder's folder, and what a variant may reuse."""
    progress("Loading the model", 0, None)
    model, settings = load_model(path), options.settings()
    declared = {spec.name: spec for spec in model.outputs}
    ranges = Collection.read(Path(options.ranges)) if options.ranges else None
    shaping = settle_shapes(
        model, options, replace(recipe, collection=recipe.collection or ranges), progress
    )
    recipe = replace(
        recipe,
        collection=shaping.collection,
        profiles=shaping.profiles,
        inputs=model.inputs,
        picks=shaping.picks,
    )
    expose(model.ir.graph, recipe.exposed)
    if settings.plugin_libraries:
        builder.load_plugins(settings.plugin_libraries)
    lacks = functools.cache(functools.partial(support.lacks, builder))
    is_exact = options.precision == "fp32" and not options.tf32
    target = builder.backend.name, builder.backend.release
    choice = Choice(options.families(), is_bundle(output), lacks, recipe.tuned, is_exact, target)
    is_checked = shaping.picks.offered and not (recipe.exposed or recipe.traced)
    check = GraphCheck(model.ir, shaping, options, choice) if is_checked else None
    prepared, checked = prepare(model.ir, shaping, options, recipe, progress, choice), None
    if check:
        prepared, recipe, checked = check.run(prepared, recipe, progress)
        recipe, check = replace(recipe, reference=check.reference), None
    whole, profile = prepared.model, shaping.profile
    outputs = output_specs(whole, declared, profile)

    progress("Parsing", 0, None)
    graph = clone(whole)
    counts = leave_padded(graph)
    collected = shaping.collection.ranges if shaping.collection.statistics else {}
    if choice.is_bundle:
        _give_outputs_makers(graph)
        ours = [node for node in graph.graph if is_ours(node)]
        inexact = dict.fromkeys(support.float64_nodes(graph.graph), "TensorRT has no float64")
        faults = _faults(graph, profile, builder, ours, faulty_nodes(graph, target) | inexact)
        _refuse(graph, {k: v for k, v in faults.items() if k is None}, builder, "export it again")
        built = build_bundle(
            graph, shaping.profiles, collected, faults, builder, settings, progress
        )
    else:
        command = shlex.join(
            ["trtbuild", "build", str(path), "-o", str(output.with_suffix(SUFFIX))]
        )
        hint = f"build a bundle, with the same options: {command}"
        _load_ours(graph, options, builder, hint)
        faults = _faults(graph, profile, builder, [], faulty_nodes(graph, target))
        _refuse(graph, faults, builder, hint)
        if wide := support.float64_nodes(graph.graph):
            log.warning(
                "TensorRT has no float64, so %d nodes compute in float32, such as %s; "
                "a bundle runs them on the host",
                len(wide),
                describe(wide[0]),
            )
        built = build_plan(graph, shaping.profiles, builder, settings)
    if options.save_onnx:
        if options.append_nms:
            whole.metadata_props[APPENDED_NMS] = json.dumps(options.appended_nms())
        save_model(whole, Path(options.save_onnx))
    if (blocks := prepared.coverage.get("attention")) and blocks.left:
        verdicts = {node: fused for node, fused in builder.attention.items() if node in blocks.left}
        prepared.coverage["attention"] = replace(blocks, by_tensorrt=verdicts or None)
    fusions, statistics = count_fusions(whole.graph), shaping.collection.statistics
    spread = distributions(statistics.counts()) if statistics else {}
    firsts = {spec.shape[0] if spec.shape else None for spec in (*model.inputs, *outputs)}
    may_batch = len(firsts) == 1 and isinstance(firsts.pop(), str)
    unbatched = why_not_batched(whole, profile) if may_batch else None
    manifest = Manifest(
        format=FORMAT,
        backend=builder.backend,
        precision=options.precision,
        inputs=_as_built(signature(whole.graph.inputs), built.dtypes),
        outputs=_as_built(outputs, built.dtypes),
        profiles=shaping.profiles,
        segments=built.segments,
        fusions=dict.fromkeys(FUSIONS, 0) | fusions,
        kept_in_fp32=prepared.kept_in_fp32,
        options=options.recorded(),
        fingerprint=fingerprint.of_model(model.digests)
        | fingerprint.of_request(model.digest, profile, output, options, ranges)
        | fingerprint.of_operators(
            {o.folder() for n in whole.graph if is_ours(n) and (o := operator_of(n))}
        ),
        distributions={label: [[*sizes], [*sizes.values()]] for label, sizes in spread.items()}
        or None,
        counts=counts or None,
        detections=detection_outputs(whole.graph) or None,
        buffers=built.buffers or None,
        kernels=kernel_uses(graph, shaping.profiles, collected) or None,
        coverage=prepared.coverage or None,
        fp32_share=prepared.fp32_share,
        fp32_cause=prepared.fp32_cause,
        checked=checked,
        batched=may_batch and not unbatched,
        unbatched_because=unbatched,
        avoided=prepared.avoided or None,
    )
    return manifest, built.files, recipe


def _give_outputs_makers(model: ir.Model) -> None:
    """Some segment must make each output, even one that is a constant."""
    editor = Editor(model.graph)
    for index, value in enumerate(model.graph.outputs):
        if value.is_initializer():
            node = editor.node("Identity", [value], "output")
            node.outputs[0].type, name = value.type, value.name
            value.name, node.outputs[0].name = editor.name(f"{name}/constant"), name
            model.graph.append(node)
            model.graph.outputs[index] = node.outputs[0]


def _load_ours(model: ir.Model, options: BuildOptions, builder: Builder, hint: str) -> None:
    if not (ours := [describe(node) for node in model.graph if is_ours(node)]):
        return
    if options.families() == frozenset():
        raise MachineError("--plugins none cannot build trtbuild's operators", *ours, hint=hint)
    if not builder.backend.has_plugins:
        raise MachineError(f"{builder.backend} cannot put plugins in a plan", *ours, hint=hint)
    builder.load_plugins(ours=True)


def _faults(
    model: ir.Model,
    profile: Ranges,
    builder: Builder,
    ours: list[ir.Node],
    known: dict[ir.Node, str],
) -> Faults:
    faults = dict(_unsupported(model, profile, builder, [*ours, *known]))
    faults.update(known.items())
    return faults


def _unsupported(model: ir.Model, profile: Ranges, builder: Builder, skip: list[ir.Node]) -> Faults:
    kinds = {op(node) for node in all_nodes(model.graph)}
    if not skip and not kinds & {"TopK", "NonZero", "If"}:
        return support.unsupported_nodes(model, builder)
    sizes = Sizes(model)
    sizes.declare_ranks()
    bounds = sizes.bounds(profile)

    def largest_k(node: ir.Node) -> int | None:
        x = sizes.operands(node)
        k = x and x.numbers(1, "k")
        return min(bounds(k[0])[1], bounds(x.dims[0][x.axis(-1)])[1]) if x and k else None

    return support.unsupported_nodes(model, builder, skip=skip, largest_k=largest_k)


def _refuse(model: ir.Model, faults: Faults, builder: Builder, hint: str) -> None:
    if faults:
        order = [node for node in (None, *model.graph) if node in faults]
        lines = [f"{describe(n) if n else 'the graph'}: {explained(n, faults[n])}" for n in order]
        if len(lines) > _LISTED:
            rest = sorted({op(node) for node in order[_LISTED:]})
            lines[_LISTED:] = [f"and {len(lines) - _LISTED} more: {', '.join(rest)}"]
        raise MachineError(
            f"{builder.backend} cannot build {len(faults)} of the model's nodes", *lines, hint=hint
        )


def _as_built(specs: list[TensorSpec], dtypes: dict[str, str]) -> list[TensorSpec]:
    built = [replace(spec, dtype=dtypes.get(spec.name, spec.dtype)) for spec in specs]
    for before, after in zip(specs, built, strict=True):
        if before.dtype not in (after.dtype, "unknown"):
            log.warning("TensorRT has no %s, so %s is %s", before.dtype, after.name, after.dtype)
    return built
