"""Recognise a linear layer: a product with constant weights, and its bias."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private
from trtbuild.model.structure import constant, input_at, op
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class Projection:
    """A linear layer, `input @ weights + bias`."""

    input: ir.Value
    weights: Array
    bias: Array
    values: list[ir.Value]
    """Its result, and the product before the bias if that is a tensor of its own."""


def projection(value: ir.Value) -> Projection | None:
    made, bias, node = [value], None, value.producer()
    if node and op(node) == "Add":
        product, added = sorted(inputs_of(node), key=lambda given: constant(given) is not None)
        made, bias, node = [value, product], constant(added), product.producer()
        if bias is None or bias.ndim != 1 or op(node) != "MatMul" or not is_private(product):
            return None
    weights = constant(input_at(node, 1)) if node and op(node) in ("MatMul", "Gemm") else None
    if node is None or weights is None or weights.ndim != 2:
        return None
    if op(node) == "Gemm":
        weights = weights.T if node.attributes.get_int("transB", 0) else weights
        bias = constant(input_at(node, 2))
        if not is_plain_gemm(node) or (input_at(node, 2) and (bias is None or bias.ndim != 1)):
            return None
    bias = np.zeros(1, weights.dtype) if bias is None else bias
    if len(bias) not in (1, weights.shape[1]):
        return None
    return Projection(inputs_of(node)[0], weights, np.broadcast_to(bias, weights.shape[1:]), made)


def is_plain_gemm(node: ir.Node) -> bool:
    scales = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    return not node.attributes.get_int("transA", 0) and all(scale == 1 for scale in scales)
