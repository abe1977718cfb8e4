"""Which operators of ours a build uses, and the order in which they go in."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.compiler.analysis.support import MAX_NMS_BOXES, MAX_TOPK
from trtbuild.compiler.fusions import stand_ins, topk
from trtbuild.compiler.fusions.fpn import paste, pooling, resize
from trtbuild.compiler.fusions.nms import operator as nms
from trtbuild.compiler.fusions.nms.padding import fuse_nms
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.model.inference import infer_types
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.model.structure import all_nodes, describe, name_of, op
from trtbuild.plugins.conv.join import JoinChannels
from trtbuild.plugins.conv.pool import Pool
from trtbuild.plugins.fpn.bilinear import Bilinear
from trtbuild.plugins.nms.detections import Detections
from trtbuild.plugins.nms.trim import Trim
from trtbuild.shapes.ranges import Range
from trtbuild.shapes.symbolic import Size, product

log = logging.getLogger(__name__)

_OF_INTEREST = {"NonMaxSuppression", "NonZero", "TopK", "RoiAlign", "If", "Loop"}
_LONG_AXIS = 2048
"""From this length, our TopK repays cutting a bundle's plan in two."""


@dataclass(frozen=True)
class Choice:
    families: frozenset[str] | None
    """None is `auto`."""
    is_bundle: bool
    lacks: Callable[[str], bool]
    """Whether the back end has no such operator."""
    tuned: Mapping[str, bool] = field(default_factory=dict)
    """Under `auto`, the families that are put in or left out to be timed, or because they were."""
    is_exact: bool = False
    """Whether the build is in FP32 without TF32."""
    target: tuple[str, tuple[int, ...]] = ("", ())
    """The back end's name and release."""
    dropped: Collection[str] = ()
    """Families that were found to change the answers."""

    def wants(self, family: str, needed: Callable[[], bool], *, better: bool = True) -> bool:
        """A plan with a plugin needs Python to load, so `auto` gives it only what it `needed`."""
        if family in self.dropped:
            return False
        if self.families is not None:
            return family in self.families
        return self.tuned.get(family, self.is_bundle and better) or needed()


def fuse(model: ir.Model, profile: Mapping[str, Range], choice: Choice) -> ir.Model:
    """Takes a normalised model over. One that holds nothing of interest is left as it is."""

    def has(*kinds: str) -> bool:
        return any(op(node) in kinds for node in all_nodes(model.graph))

    def tidy() -> Sizes:
        prune(model)
        infer_types(model)
        return simplify(model, profile)

    def lacking(kind: str) -> Callable[[], bool]:
        return lambda: has(kind) and choice.lacks(kind)

    if not has(*_OF_INTEREST) and not any(map(operator_of, model.graph)):
        return model
    model = raise_opset(model, 12)  # The first whose Min and Max take integers.
    nms.drop_guards(model, simplify(model, profile))
    stand_ins.fuse_stand_ins(
        model, lambda node, ours: choice.wants(ours.family, lambda: choice.lacks(node.op_type))
    )
    sizes = tidy()
    if has("RoiAlign") and choice.wants(
        "fpn", lambda: lacking("NonZero")() or lacking("RoiAlign")()
    ):
        pooling.fuse_pooling(model, sizes)
        prune(model)
    if has("RoiAlign") and choice.wants("fpn", lacking("RoiAlign"), better=False):
        pooling.fuse_lone_poolers(model)
    if choice.wants("fpn", lambda: True):  # No TensorRT parses that loop.
        paste.fuse_paste(model, sizes)
    sizes = tidy()
    if has("NonMaxSuppression") and choice.wants("nms", lacking("NonMaxSuppression")):
        # Whoever loads a plan without trtbuild would not expect NMS's own result to be padded.
        exact = [name_of(v) for v in model.graph.outputs if nms.is_nms(v.producer())]
        model = fuse_nms(model, profile, () if choice.is_bundle else exact)
        topk.stack_topk(model, tidy())
        sizes = tidy()
    bounds, is_cut_anyway = sizes.bounds(profile), any(map(is_ours, model.graph))

    def wants_topk(length: Size, k: Size) -> bool:
        is_better = is_cut_anyway or bounds(length)[1] >= _LONG_AXIS
        most = min(bounds(k)[1], bounds(length)[1])
        return choice.wants("topk", lambda: most > MAX_TOPK, better=is_better)

    topk.fuse_topk(model, sizes, wants_topk)
    if choice.is_exact and is_cut_anyway and choice.wants("fpn", lambda: False):
        resize.fuse_resize(model, tidy())
    _warn_of_caps(model, sizes, profile, choice)
    tidy()
    return model


def _warn_of_caps(
    model: ir.Model, sizes: Sizes, profile: Mapping[str, Range], choice: Choice
) -> None:
    bounds = sizes.bounds(profile)
    for node in all_nodes(model.graph):
        is_efficient = isinstance(operator_of(node), Detections) and not is_ours(node)
        if (nms.is_nms(node) or is_efficient) and not choice.lacks(node.op_type):
            scores = sizes.dims.get(node.inputs[1]) if node.inputs[1] else None
            if scores is None or bounds(product(scores[1:]))[1] > MAX_NMS_BOXES:
                log.warning(
                    "TensorRT's own NMS looks at only the best %s boxes, and %s may have more; "
                    "--plugins nms has no such cap",
                    f"{MAX_NMS_BOXES:,}",
                    describe(node),
                )


def count_fusions(graph: ir.Graph) -> dict[str, int]:
    counts: dict[str, int] = {}
    for operator in (operator_of(node) for node in graph if is_ours(node)):
        if operator and not isinstance(operator, Trim | Bilinear | Pool | JoinChannels):
            counts[operator.family] = counts.get(operator.family, 0) + 1
    return counts
