"""From the loaded model to the graph that TensorRT is given."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.engine.manifest import Coverage, Precision
from trtbuild.graph.attention.fusion import fuse_attention
from trtbuild.graph.fusions.choice import Choice, fuse
from trtbuild.graph.fusions.yolo import append_nms
from trtbuild.graph.normalise import normalise, raise_opset
from trtbuild.graph.precision.rewrite import narrow_model
from trtbuild.graph.runnable import Runnable
from trtbuild.pipeline.cut_ranges import learn_types
from trtbuild.pipeline.options import BuildOptions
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
    progress: Progress,
    choice: Choice | None = None,
) -> Prepared:
    """Takes `model` over. With no `choice`, no operator of ours goes in."""
    progress("Checking the profile", 0, None)
    normalise(model)
    Runnable(model).check(shaping.profile)
    if options.precision == "bf16":
        model = raise_opset(model, _BF16_OPSET)
    if appended := options.appended_nms():
        model = append_nms(model, *appended)
    coverage = {}
    if choice:
        progress("Fusing", 0, None)
        model = fuse(model, shaping.profile, choice)
        is_wanted = choice.wants("attention", lambda: False, better=False)
        fused, left = fuse_attention(model, shaping.profile, is_wanted)
        if fused or left:
            coverage["attention"] = Coverage(fused + len(left), fused, left)
        if choice.is_bundle:
            learn_types(model, shaping.profile)
    if options.precision == "fp32":
        return Prepared(model, coverage=coverage)

    progress(f"Converting to {options.precision.upper()}", 0, None)
    statistics = shaping.collection.statistics
    if options.precision == "fp16" and statistics is None:
        log.warning(
            "no magnitudes were collected, so only the graph's structure guards against FP16 "
            "overflow; build with --data, or with --ranges from `trtbuild collect`"
        )
    magnitudes = statistics.magnitudes if statistics else None
    return Prepared(model, narrow_model(model, _NARROW[options.precision], magnitudes), coverage)
