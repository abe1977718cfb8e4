"""The steps of a build between the model's file and the engine's, with the builder running."""

from __future__ import annotations

import functools
import json
import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtbuild import serial
from trtbuild.api.checkpoints import Checkpoints
from trtbuild.api.graph_check import GraphCheck
from trtbuild.api.recipe import Recipe, Request
from trtbuild.api.shaping import needs_calibration, settle_shapes
from trtbuild.artifact import fingerprint
from trtbuild.artifact.bundle import SUFFIX, is_bundle
from trtbuild.artifact.edges import EDGES
from trtbuild.artifact.manifest import PLACES, Checked, Coverage, Manifest
from trtbuild.artifact.metadata import Metadata
from trtbuild.artifact.segments import PlanSegment
from trtbuild.backend.builder import Builder
from trtbuild.backend.lowering import lower
from trtbuild.backend.uses import Uses, points_between, usual_points
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.batching import why_not_batched
from trtbuild.compiler.analysis.outputs import extends_an_input, output_specs
from trtbuild.compiler.dump import dumping
from trtbuild.compiler.edges import apply_edges, edges_asked_for
from trtbuild.compiler.estimate import favours_a_bundle
from trtbuild.compiler.partition.learnt import Evidence, room_factor
from trtbuild.compiler.partition.padded_outputs import leave_padded
from trtbuild.compiler.pipeline import PASSES, run_passes
from trtbuild.compiler.unit import Report, Unit
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.dependence import detection_outputs
from trtbuild.model.edit import clone, expose
from trtbuild.model.load import Model, load_model
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.model.save import save_model
from trtbuild.model.structure import all_nodes, signature
from trtbuild.plugins import FUSIONS
from trtbuild.plugins.conv.global_pool import GlobalPool
from trtbuild.plugins.conv.interpolate import Interpolate
from trtbuild.plugins.conv.join import JoinChannels
from trtbuild.plugins.conv.pool import Pool
from trtbuild.plugins.fpn.bilinear import Bilinear
from trtbuild.plugins.nms.trim import Trim
from trtbuild.runtime.session import APPENDED_NMS
from trtbuild.shapes.distributions import distributions
from trtbuild.shapes.ranges import Ranges, envelope, larger
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)


def assemble(
    request: Request, recipe: Recipe, builder: Builder, graph_path: Path | None
) -> tuple[Manifest, list[Path], Recipe]:
    """Return the manifest, the segments' files, and the recipe that a variant may start from."""
    output, options, progress = request.output, request.options, request.progress
    progress("Loading the model", 0, None)
    model = load_model(request.model)
    metadata, edges = Metadata.of(model.ir), edges_asked_for(model, options)
    apply_edges(model, edges)
    declared = {spec.name: spec for spec in model.outputs}
    ranges, ranges_digest = (
        Collection.read_with_digest(Path(options.ranges)) if options.ranges else (None, None)
    )
    is_first = not recipe.profiles
    recipe = replace(recipe, collection=recipe.collection or edges.for_engine(ranges))
    recipe, check_profiles = settle_shapes(model, options, recipe, progress)
    statistics = recipe.collection and recipe.collection.statistics
    collected = recipe.collection.ranges if recipe.collection and statistics else {}
    bundle = shlex.join(
        ["trtbuild", "build", str(request.model), "-o", str(output.with_suffix(SUFFIX))]
    )
    describe = functools.cache(lambda: _describe(model, unit.model, declared, unit.profile))
    builder.meanwhile = [check_profiles, describe]
    try:
        if is_bundle(output) or options.is_checked:  # Both rely on the profiles, and take long.
            check_profiles()
        expose(model.ir.graph, recipe.exposed)
        unit, recipe, checked = _compile(model, request, recipe, builder, is_first)
        whole, profile, report = unit.model, unit.profile, unit.report
        if is_first and favours_a_bundle(unit):
            log.warning("on this GPU a bundle should be much faster than this plan: %s", bundle)
        progress("Parsing", 0, None)
        graph = clone(whole)
        # Another program will run a native plan, and must get outputs of their true sizes.
        counts = {} if options.native_library() else leave_padded(graph)
        hint = f"build a bundle, with the same options: {bundle}"
        factor = room_factor(profile, collected, options.headroom_share())
        evidence = Evidence(collected, factor, recipe.learnt)
        built = lower(unit, graph, recipe.profiles, evidence, builder, progress, hint)
    except Exception:
        check_profiles()  # A profile that does not run is the likelier cause.
        raise
    outputs, batched, unbatched, made_from = describe()
    if extends_an_input(whole):  # Compiling kernels for each length of a cache would never pay.
        built.segments = [
            replace(s, sized_by_data=True) if isinstance(s, PlanSegment) else s
            for s in built.segments
        ]
    if graph_path:
        if options.append_nms:
            whole.metadata_props[APPENDED_NMS] = json.dumps(options.appended_nms())
        if edges:
            whole.metadata_props[EDGES] = serial.dumps(edges)
        save_model(whole, graph_path)
    ours = [
        operator
        for node in all_nodes(whole.graph)
        if is_ours(node) and (operator := operator_of(node))
    ]
    made_from |= options.fingerprint(output) | fingerprint.of_operators({o.folder() for o in ours})
    made_from |= fingerprint.of_estimates(unit.policy.estimates)
    if ranges:
        made_from |= fingerprint.of_ranges(
            ranges, model.digest, profile, output, options.recorded()
        )
    spread = distributions(statistics.counts()) if statistics else {}
    native = options.native_library() if ours else None
    uses = Uses(graph, recipe.profiles, collected)
    kernels = [] if native else uses.at_opt()
    warm = uses.at(usual_points(recipe.collection, recipe.profiles)) if kernels else []
    is_stored = kernels and is_bundle(output) and (options.targets or find_gpu(options.device))
    manifest = Manifest(
        format=built.format,
        backend=builder.backend,
        precision=options.precision,
        inputs=_as_built(signature(whole.graph.inputs), built.dtypes),
        outputs=_as_built(outputs, built.dtypes),
        profiles=list(recipe.profiles),
        segments=built.segments,
        fusions=dict.fromkeys(FUSIONS, 0) | count_fusions(whole.graph),
        kept_in_fp32=report.kept_in_fp32,
        options=options.recorded(),
        fingerprint=made_from,
        distributions={label: [[*sizes], [*sizes.values()]] for label, sizes in spread.items()}
        or None,
        counts=counts or None,
        detections=detection_outputs(whole.graph) or None,
        buffers=built.buffers or None,
        kernels=kernels or None,
        warm=warm or None,
        spare=uses.at(points_between(recipe.profiles)) if is_stored else None,
        tuned=dict(recipe.tuned) if recipe.tuned or options.tune else None,
        coverage=_coverage(report, builder.attention) or None,
        fp32_share=report.fp32_share,
        fp32_cause=report.fp32_cause,
        checked=checked,
        batched=batched,
        unbatched_because=unbatched,
        avoided=report.avoided or None,
        ranges_digest=ranges_digest,
        regions=report.regions or None,
        legalised=report.legalised or None,
        inexact=[*report.inexact] or None,
        learnt=built.learnt or None,
        host_cost=built.host_cost,
        quantisation=recipe.quantised,
        edges=edges or None,
        metadata=metadata,
        origins=report.origins or None,
        native_library=native and Path(native).name,
    )
    return manifest, built.files, recipe


def _compile(
    model: Model, request: Request, recipe: Recipe, builder: Builder, is_first: bool
) -> tuple[Unit, Recipe, Checked | None]:
    options, statistics = request.options, recipe.collection and recipe.collection.statistics
    if is_bundle(request.output):
        options.check_bundle()
    if options.plugin_libraries:
        builder.load_plugins(options.settings().plugin_libraries)
    lacks = functools.cache(functools.partial(support.lacks, builder))
    unit = Unit(
        model.ir,
        envelope(recipe.profiles),
        options,
        builder.backend,
        is_bundle(request.output),
        lacks,
    )
    picks, quantiser, planned = recipe.picks, None, recipe.quantised
    if needs_calibration(model.ir, options) and not planned:
        from trtbuild.api.quantising import Quantiser

        quantiser = Quantiser(model, request, recipe)
        recipe = replace(recipe, magnitudes=quantiser.magnitudes)
        if options.is_checked and options.verify_data is None:
            picks = held_out if (held_out := quantiser.picks(model.ir, recipe)).offered else picks
    elif is_first and options.number_format.levels and not planned:
        from trtbuild.api.quantising import say_it_is_quantised

        say_it_is_quantised(model.ir, options)
    if statistics or recipe.magnitudes:
        unit.magnitudes = larger(statistics.magnitudes if statistics else {}, recipe.magnitudes)
    unit.decisions = replace(recipe, quantised=None)  # It is checked and mended in FP16 first.
    is_known = recipe.kept_in_fp32 is not None or (statistics and statistics.measured_samples)
    if unit.precision.needs_magnitudes and not (is_known or unit.magnitudes):
        log.warning(
            "no magnitudes were collected, so only the graph's structure guards against FP16 "
            "overflow; build with --data, or with --ranges from `trtbuild collect`"
        )
    is_checked = picks and picks.offered and not (recipe.exposed or recipe.traced)
    check, checked = GraphCheck(unit, picks) if picks and is_checked else None, None
    with dumping(options.dump_passes if is_first else None, unit) as observe:
        run = functools.partial(run_passes, progress=request.progress, observe=observe)
        kept = Checkpoints(unit, run) if quantiser or planned else None
        if check or not kept:
            run(unit, Checkpoints.REST if kept else PASSES)
        if check:
            unit, checked = check.run(unit, request.progress)
            mended, dropped = unit.decisions.mended, unit.decisions.dropped
            recipe = replace(recipe, mended=mended, dropped=dropped, reference=check.reference)
        if kept:
            kept.follow(unit)
            if quantiser:
                planned = quantiser.plan(kept, checked.cpu_error if checked else 0.0)
            unit = kept.quantised(recipe := replace(recipe, quantised=planned, picks=picks))
            recipe = replace(recipe, quantised=unit.decisions.quantised)
            checked = check.run_quantised(unit, checked) if check and checked else None
    return unit, recipe, checked


def _describe(
    source: Model, model: ir.Model, declared: Mapping[str, TensorSpec], profile: Ranges
) -> tuple[list[TensorSpec], bool, str | None, dict[str, str]]:
    """Return the outputs, whether the first axis is a batch or why not, and the model's digests."""
    outputs = output_specs(model, declared, profile)
    firsts = {
        spec.shape[0] if spec.shape else None for spec in (*signature(model.graph.inputs), *outputs)
    }
    may_batch = len(firsts) == 1 and isinstance(firsts.pop(), str)
    why_not = why_not_batched(model, profile) if may_batch else None
    return outputs, may_batch and not why_not, why_not, fingerprint.of_model(source.digests)


def _coverage(report: Report, by_tensorrt: Mapping[str, bool]) -> dict[str, Coverage]:
    found = {}
    for family in PLACES:
        if regions := [region for region in report.regions if region.family == family]:
            left = {region.node: region.reason for region in regions if not region.fused}
            verdicts = {node: fused for node, fused in by_tensorrt.items() if node in left}
            changes = report.layout_changes if family == "conv" else None
            fused = sum(region.fused for region in regions)
            found[family] = Coverage(len(regions), fused, left, changes, verdicts or None)
    return found


def count_fusions(graph: ir.Graph) -> dict[str, int]:
    counts: dict[str, int] = {}
    for operator in (operator_of(node) for node in all_nodes(graph) if is_ours(node)):
        if operator and not isinstance(
            operator, Trim | Bilinear | Pool | JoinChannels | GlobalPool | Interpolate
        ):
            counts[operator.family] = counts.get(operator.family, 0) + 1
    return counts


def _as_built(specs: list[TensorSpec], dtypes: dict[str, str]) -> list[TensorSpec]:
    built = [replace(spec, dtype=dtypes.get(spec.name, spec.dtype)) for spec in specs]
    for before, after in zip(specs, built, strict=True):
        if before.dtype not in (after.dtype, "unknown"):
            log.warning("TensorRT has no %s, so %s is %s", before.dtype, after.name, after.dtype)
    return built
