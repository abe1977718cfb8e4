"""Find each NonMaxSuppression, and warn where TensorRT's own may lose boxes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.support import MAX_NMS_BOXES
from trtbuild.compiler.fusions.nms.padding import with_our_nms
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, compiler_pass, fusion
from trtbuild.model.structure import all_nodes, describe, name_of, op
from trtbuild.plugins.nms.detections import Detections
from trtbuild.plugins.spec import FLOATS
from trtbuild.shapes.symbolic import product

log = logging.getLogger(__name__)


@fusion("nms", when=lambda unit: unit.has("NonMaxSuppression"))
def fuse_nms(unit: Unit) -> Iterator[Region]:
    """Yield each NMS, and then pad the graph once around all that were chosen."""
    chosen, sizes = set[str](), unit.shapes

    def choose(node: ir.Node) -> None:
        dtypes = [value.dtype for value in inputs_of(node)[:2]]
        is_typed = all(dtype and dtype.numpy().name in FLOATS for dtype in dtypes)
        expect(is_typed, f"our NMS takes only {' and '.join(FLOATS)}")
        expect(sizes.operands(node), "its shapes are not known")
        chosen.add(name_of(node.outputs[0]))

    for node in unit.nodes("NonMaxSuppression"):
        yield Region(node, functools.partial(choose, node), needed=unit.lacks(node.op_type))
    if chosen:
        # Whoever loads a plan without trtbuild would not expect NMS's own result to be padded.
        exact = () if unit.is_bundle else chosen & {*map(name_of, unit.model.graph.outputs)}
        unit.model = with_our_nms(unit.model, unit.profile, chosen, exact)


def _stock(unit: Unit) -> list[ir.Node]:
    def is_nms(node: ir.Node) -> bool:
        return op(node) == "NonMaxSuppression" or node.op_type == Detections.stands_in_for

    return [n for n in all_nodes(unit.model.graph) if is_nms(n) and not unit.lacks(n.op_type)]


@compiler_pass(when=_stock)
def warn_of_nms_cap(unit: Unit) -> None:
    sizes = unit.shapes
    for node in _stock(unit):
        scores = sizes.dims.get(inputs_of(node)[1])
        if scores is None or sizes.bounds(unit.profile)(product(scores[1:]))[1] > MAX_NMS_BOXES:
            log.warning(
                "TensorRT's own NMS looks at only the best %s boxes, and %s may have more; "
                "--plugins nms has no such cap",
                f"{MAX_NMS_BOXES:,}",
                describe(node),
            )
