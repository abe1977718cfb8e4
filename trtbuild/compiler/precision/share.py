"""How much of a downcast model's arithmetic stays in FP32, and what first causes that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.analysis.work import is_product, multiply_adds, typical_shapes
from trtbuild.compiler.precision.structure import is_float
from trtbuild.model.structure import all_nodes, describe, label
from trtbuild.shapes.ranges import Range


def fp32_share(
    model: ir.Model, profile: Mapping[str, Range], kept: Mapping[str, Sequence[str]]
) -> tuple[float, str | None]:
    """Return the share of the multiply-adds at the profile's opt, and the first cause of any.

    A product between Q/DQ nodes is not in FP32. One in a subgraph counts once.
    """
    reasons = {name: reason for reason, names in kept.items() for name in names}
    owners = {
        inner: node for node in model.graph for inner in all_nodes([node]) if is_product(inner)
    }
    in_fp32 = [n for n in owners if is_float(n.inputs[0]) and reasons.get(label(n)) != "quantised"]
    if not in_fp32:
        return 0.0, None
    shape_of = typical_shapes(shapes_of(model), profile)
    counts = {node: multiply_adds(node, shape_of) for node in owners}
    share = sum(counts[node] for node in in_fp32) / max(sum(counts.values()), 1)
    # The first that matters: a rotary embedding's small product is in FP32 in most decoders.
    most = max(counts[node] for node in in_fp32)
    first = next(node for node in in_fp32 if counts[node] * 100 >= most)
    return share, _cause(owners[first], reasons)


def _cause(product: ir.Node, reasons: Mapping[str, str]) -> str:
    """Return the earliest node from which the product's reason has spread to it."""
    reason, first = reasons.get(label(product)), product
    if reason is None:
        return f"{describe(product)} is in FP32"
    while earlier := [n for n in first.predecessors() if reasons.get(label(n)) == reason]:
        first = earlier[0]
    spread = "" if first is product else f", which reaches {describe(product)}"
    return f"{reason}, at {describe(first)}{spread}"
