"""The multiply-adds of a model's products."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import HEAVY, op
from trtbuild.plugins.attention.attention import Attention
from trtbuild.shapes.ranges import Range, Shape


def is_product(node: ir.Node) -> bool:
    return op(node) in HEAVY or isinstance(operator_of(node), Attention)


def typical_shapes(
    sizes: ShapeAnalysis, ranges: Mapping[str, Range]
) -> Callable[[ir.Value | None], Shape]:
    """Return a function that gives a tensor's shape at opt, with 1 for a size not known."""
    return lambda value: sizes.at(sizes.dims.get(value, ()) if value else (), ranges, lambda _: 1)


def multiply_adds(node: ir.Node, shape_of: Callable[[ir.Value | None], Shape]) -> int:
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
