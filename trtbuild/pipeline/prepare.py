"""From the loaded model to the graph that TensorRT is given."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.engine.manifest import Coverage, Precision
from trtbuild.errors import InputError, did_you_mean
from trtbuild.graph.attention.fusion import fuse_attention
from trtbuild.graph.fusions.choice import Choice, fuse
from trtbuild.graph.fusions.yolo import append_nms
from trtbuild.graph.layout.folding import fold_affine
from trtbuild.graph.layout.fusion import fuse_convolutions
from trtbuild.graph.normalise import raise_opset
from trtbuild.graph.precision.rewrite import narrow_model
from trtbuild.graph.simplify import simplify
from trtbuild.model.structure import name_of, op
from trtbuild.pipeline.cut_ranges import learn_types
from trtbuild.pipeline.options import BuildOptions
from trtbuild.pipeline.recipe import Recipe
from trtbuild.pipeline.shaping import Shaping
from trtbuild.progress import Progress

log = logging.getLogger(__name__)

_NARROW: dict[Precision, ir.DataType] = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_BF16_OPSET = 22
"""The first in which convolution and pooling take BF16."""


@dataclass
class Prepared:
    model: ir.Model
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict)
    coverage: dict[str, Coverage] = field(default_factory=dict)


def prepare(
    model: ir.Model,
    shaping: Shaping,
    options: BuildOptions,
    recipe: Recipe,
    progress: Progress,
    choice: Choice,
) -> Prepared:
    """Takes a normalised model over."""
    names = {
        name for node in model.graph for name in (node.name, *map(name_of, node.outputs)) if name
    }
    for name in set(options.keep_fp32) - names:
        raise InputError(
            f"--keep-fp32: the model has no node or tensor '{name}'",
            hint=did_you_mean(name, names) or "give a node's name, or that of its result",
        )
    if options.precision == "bf16":
        model = raise_opset(model, _BF16_OPSET)
    if appended := options.appended_nms():
        model = append_nms(model, *appended)
    coverage = {}
    progress("Fusing", 0, None)
    model = fuse(model, shaping.profile, choice)
    is_wanted = choice.wants("attention", lambda: False, better=False)
    fused, left = fuse_attention(model, shaping.profile, is_wanted)
    if fused or left:
        coverage["attention"] = Coverage(fused + len(left), fused, left)
    if choice.is_bundle:
        learn_types(model, shaping.profile)
    wants_conv = choice.wants("conv", lambda: False, better=False)
    wants_conv &= options.precision == "fp16" or choice.is_exact
    wants_conv &= any(op(node) == "Conv" for node in model.graph)
    dtype = _NARROW.get(options.precision, ir.DataType.FLOAT)
    if wants_conv:
        model = raise_opset(model, 11)  # The first whose Slice takes inputs.
        simplify(model, shaping.profile)
    if wants_conv or options.precision != "fp32":  # Before rounding, so that it rounds once.
        fold_affine(model, {*options.keep_fp32, *recipe.repaired})
    kept = {} if options.precision == "fp32" else _narrow(model, shaping, options, recipe, progress)
    convs = fuse_convolutions(model, dtype if wants_conv else None)
    if convs.fused or convs.left:
        found = convs.fused + len(convs.left)
        coverage["conv"] = Coverage(found, convs.fused, convs.left, convs.layout_changes)
    return Prepared(model, kept, coverage)


def _narrow(
    model: ir.Model, shaping: Shaping, options: BuildOptions, recipe: Recipe, progress: Progress
) -> dict[str, list[str]]:
    progress(f"Converting to {options.precision.upper()}", 0, None)
    statistics = shaping.collection.statistics
    is_known = recipe.kept_in_fp32 is not None or (statistics and statistics.measured_samples)
    if options.precision == "fp16" and not is_known:
        log.warning(
            "no magnitudes were collected, so only the graph's structure guards against FP16 "
            "overflow; build with --data, or with --ranges from `trtbuild collect`"
        )
    magnitudes = statistics.magnitudes if statistics else None
    named = {"asked for": options.keep_fp32, "found by --verify": recipe.repaired}
    for reason, nodes in (recipe.kept_in_fp32 or {}).items():
        named[reason] = [*nodes, *named.get(reason, ())]
    is_replayed = recipe.kept_in_fp32 is not None
    return narrow_model(
        model, _NARROW[options.precision], magnitudes, named, only_named=is_replayed
    )
