"""How much of a downcast model's arithmetic stays in FP32, and what first causes that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.precision.structure import HEAVY, is_float
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, describe, label, op
from trtbuild.plugins.attention.attention import Attention
from trtbuild.shapes.ranges import Range, Shape


def fp32_share(
    model: ir.Model, profile: Mapping[str, Range], kept: Mapping[str, Sequence[str]]
) -> tuple[float, str | None]:
    """Return the share of the multiply-adds at the profile's opt, and the first cause of any.

    A product between Q/DQ nodes is not in FP32. One in a subgraph counts once.
    """
    reasons = {name: reason for reason, names in kept.items() for name in names}
    owners = {
        inner: node
        for node in model.graph
        for inner in all_nodes([node])
        if op(inner) in HEAVY or isinstance(operator_of(inner), Attention)
    }
    in_fp32 = [n for n in owners if is_float(n.inputs[0]) and reasons.get(label(n)) != "quantised"]
    if not in_fp32:
        return 0.0, None
    sizes = shapes_of(model)

    def shape_of(value: ir.Value | None) -> Shape:
        return sizes.at(sizes.dims.get(value, ()) if value else (), profile, lambda symbol: 1)

    counts = {node: _multiply_adds(node, shape_of) for node in owners}
    share = sum(counts[node] for node in in_fp32) / max(sum(counts.values()), 1)
    # The first that matters: a rotary embedding's small product is in FP32 in most decoders.
    most = max(counts[node] for node in in_fp32)
    first = next(node for node in in_fp32 if counts[node] * 100 >= most)
    return share, _cause(owners[first], reasons)


def _multiply_adds(node: ir.Node, shape_of: Callable[[ir.Value | None], Shape]) -> int:
    """Return a node's multiply-adds, or 0 where a shape is not known."""
    shapes, result = [*map(shape_of, node.inputs)], shape_of(node.outputs[0])
    first, second = shapes[0], shapes[min(len(shapes) - 1, 1)]
    kind, made = op(node), math.prod(result)
    if not first or not second:
        return 0
    if isinstance(ours := operator_of(node), Attention):
        orders = ours.layout.split(",")
        return 2 * made * shapes[len(orders) - 1][orders[-1].index("s")]
    if kind == "Attention":
        past = shapes[4][-2] if len(shapes) > 4 and shapes[4] else 0
        return (math.prod(first) + made) * (second[-2] + past)
    if kind in ("Conv", "ConvTranspose"):
        return (made if kind == "Conv" else math.prod(first)) * math.prod(second[1:])
    if kind in ("MatMul", "Gemm"):
        return made * first[0 if node.attributes.get_int("transA", 0) else -1]
    if kind == "Einsum":
        equation = node.attributes.get_string("equation", "").replace(" ", "")
        given, _, kept = equation.partition("->")
        summed: dict[str, int] = {}
        for letters, shape in zip(given.split(","), shapes, strict=False):
            before, _, after = letters.partition("...")
            summed |= dict(zip(before, shape, strict=False))
            summed |= dict(zip(after[::-1], shape[::-1], strict=False))
        return made * math.prod(size for letter, size in summed.items() if letter not in kept)
    return math.prod(first[:-1]) * (math.prod(second) + math.prod(shapes[2]))  # Recurrent layers.


def _cause(product: ir.Node, reasons: Mapping[str, str]) -> str:
    """Return the earliest node from which the product's reason has spread to it."""
    reason, first = reasons.get(label(product)), product
    if reason is None:
        return f"{describe(product)} is in FP32"
    while earlier := [n for n in first.predecessors() if reasons.get(label(n)) == reason]:
        first = earlier[0]
    spread = "" if first is product else f", which reaches {describe(product)}"
    return f"{reason}, at {describe(first)}{spread}"
