"""From the loaded model to the graph that TensorRT is given."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import Shaping
from trtbuild.artifact.manifest import FUSIONS, Coverage, Precision
from trtbuild.compiler.fusions.attention.blocks import is_attention
from trtbuild.compiler.fusions.attention.fusion import rewrite_attention
from trtbuild.compiler.fusions.conv.fusion import fuse_convolutions
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.partition.cut_ranges import learn_types
from trtbuild.compiler.passes.append_nms import append_nms
from trtbuild.compiler.passes.faults.table import avoid_faults
from trtbuild.compiler.passes.fold_affine import fold_affine
from trtbuild.compiler.passes.gelu import may_be_gelu, rewrite_gelus
from trtbuild.compiler.passes.patches import is_patch_embedding, rewrite_patches
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.compiler.policy import Choice, count_fusions, fuse
from trtbuild.compiler.precision.downcast import narrow_model
from trtbuild.compiler.precision.share import fp32_share
from trtbuild.errors import InputError, did_you_mean
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import name_of, op
from trtbuild.options import BuildOptions
from trtbuild.plugins import headers
from trtbuild.plugins.conv import tiling
from trtbuild.plugins.conv.conv import Conv
from trtbuild.progress import Progress
from trtbuild.shapes.ranges import Shape

log = logging.getLogger(__name__)

Named = dict[str, list[str]]

BY_THE_CHECK = "found by the check"
_NARROW: dict[Precision, ir.DataType] = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_BF16_OPSET = 22
"""The first in which convolution and pooling take BF16."""


@dataclass
class Rewritten:
    """A graph that is fused, but not yet narrowed."""

    model: ir.Model
    choice: Choice
    named: Named
    coverage: dict[str, Coverage]
    rewrites: list[str]
    """Those that it went through, of the ones that can be left out."""


@dataclass
class Prepared:
    model: ir.Model
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict)
    coverage: dict[str, Coverage] = field(default_factory=dict)
    fp32_share: float | None = None
    fp32_cause: str | None = None
    rewrites: list[str] = field(default_factory=list)
    avoided: dict[str, int] = field(default_factory=dict)


def prepare(
    model: ir.Model,
    shaping: Shaping,
    options: BuildOptions,
    recipe: Recipe,
    progress: Progress,
    choice: Choice,
) -> Prepared:
    """Takes a normalised model over."""
    rewritten = rewrite(model, shaping, options, recipe, progress, choice)
    statistics = shaping.collection.statistics
    is_known = recipe.kept_in_fp32 is not None or (statistics and statistics.measured_samples)
    if options.precision == "fp16" and not is_known:
        log.warning(
            "no magnitudes were collected, so only the graph's structure guards against FP16 "
            "overflow; build with --data, or with --ranges from `trtbuild collect`"
        )
    if options.precision != "fp32":
        progress(f"Converting to {options.precision.upper()}", 0, None)
    return finish(rewritten, shaping, options, recipe)


def rewrite(
    model: ir.Model,
    shaping: Shaping,
    options: BuildOptions,
    recipe: Recipe,
    progress: Progress,
    choice: Choice,
) -> Rewritten:
    named, spared = _resolved(model, options, recipe)
    choice, is_narrow = replace(choice, dropped=recipe.dropped), options.precision != "fp32"
    if options.precision == "bf16":
        model = raise_opset(model, _BF16_OPSET)
    if appended := options.appended_nms():
        model = append_nms(model, *appended)
    progress("Fusing", 0, None)
    model = fuse(model, shaping.profile, choice)
    coverage, rewrites = {}, list(count_fusions(model.graph))

    def applies(name: str, is_wanted: bool, to: Callable[[ir.Node], object]) -> bool:
        is_used = is_wanted and name not in recipe.dropped and any(map(to, model.graph))
        rewrites.extend([name] if is_used else [])
        return is_used

    fuses = choice.wants("attention", lambda: False, better=False)
    attends = applies("attention", fuses or is_narrow, is_attention)
    has_patches = applies("patches", is_narrow, is_patch_embedding)
    has_gelus = applies("gelu", is_narrow, may_be_gelu)
    is_suited = options.precision == "fp16" or choice.is_exact
    wants_conv = is_suited and choice.wants("conv", lambda: False, better=False)
    if attends or has_patches or has_gelus:
        model = raise_opset(model, 11)  # The first whose Slice takes inputs, and Equal floats.
    fused, left = rewrite_attention(
        model, shaping.profile, fuses=fuses, respells=is_narrow and attends, spared=spared
    )
    if fused or left:
        coverage["attention"] = Coverage(fused + len(left), fused, left)
    if choice.is_bundle:
        learn_types(model, shaping.profile)
    if has_patches:
        rewrite_patches(model, spared)
    if has_gelus:
        rewrite_gelus(model, spared)
    if is_narrow:
        prune(model)
        infer_types(model)
    if wants_conv := applies("conv", wants_conv, lambda node: op(node) == "Conv"):
        model = raise_opset(model, 11)
        simplify(model, shaping.profile)
    if applies("folding", wants_conv or is_narrow, lambda node: op(node) == "Conv"):
        fold_affine(model, spared)  # Before rounding, so that it rounds once.
    return Rewritten(model, choice, named, coverage, rewrites)


def finish(start: Rewritten, shaping: Shaping, options: BuildOptions, recipe: Recipe) -> Prepared:
    """Narrow the graph, lay its convolutions out, and steer it round the back end's faults."""
    model, dtype = start.model, _NARROW.get(options.precision, ir.DataType.FLOAT)
    prepared = Prepared(model, coverage=dict(start.coverage), rewrites=start.rewrites)
    if options.precision != "fp32":
        statistics = shaping.collection.statistics
        named = start.named | {BY_THE_CHECK: [*start.named.get(BY_THE_CHECK, ()), *recipe.mended]}
        kept = prepared.kept_in_fp32 = narrow_model(
            model,
            dtype,
            statistics.magnitudes if statistics else None,
            named,
            only_named=recipe.kept_in_fp32 is not None,
        )
        prepared.fp32_share, prepared.fp32_cause = fp32_share(model, shaping.profile, kept)
    convs = fuse_convolutions(
        model, dtype if "conv" in start.rewrites else None, _runs_here(options)
    )
    if convs.fused or convs.left:
        found = convs.fused + len(convs.left)
        prepared.coverage["conv"] = Coverage(found, convs.fused, convs.left, convs.layout_changes)
    prepared.model, prepared.avoided = avoid_faults(model, start.choice.target)
    return prepared


def _resolved(model: ir.Model, options: BuildOptions, recipe: Recipe) -> tuple[Named, set[str]]:
    """Return by reason the nodes that are named for FP32, each with its tensors, which can be
    followed through rewrites. Return also the names that no rewrite may merge away.
    """
    made = {name_of(v): [name_of(v)] for node in model.graph for v in node.outputs if v.name}
    made |= {node.name: [*map(name_of, node.outputs)] for node in model.graph if node.name}
    for name in set(options.keep_fp32) - made.keys():
        raise InputError(
            f"--keep-fp32: the model has no node or tensor '{name}'",
            hint=did_you_mean(name, made) or "give a node's name, or that of its result",
        )
    named = {"asked for": options.keep_fp32, "found by --verify": recipe.repaired}
    for reason, nodes in (recipe.kept_in_fp32 or {}).items():
        named[reason] = [*nodes, *named.get(reason, ())]
    whole = {
        reason: [other for name in names for other in (name, *made.get(name, ()))]
        for reason, names in named.items()
    }
    return whole, {*whole["asked for"], *whole["found by --verify"]}


def _runs_here(options: BuildOptions) -> Callable[[Conv, Shape], bool]:
    """Under `--plugins all` without CUTLASS, only the convolutions that need none of it."""
    if options.families() != frozenset(FUSIONS) or headers.has_cutlass():
        return lambda conv, filters: True
    gpu = find_gpu(options.device)
    is_hopper = gpu is not None and gpu.capability == (9, 0) and not options.targets
    return lambda conv, filters: (
        tiling.is_stem(conv, filters) or (is_hopper and tiling.suits_hopper(conv, filters))
    )
