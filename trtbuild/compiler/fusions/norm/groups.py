"""Recognise a group norm or an instance norm, with its channels first."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private, users
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.norm.spellings import FLOAT_TYPES
from trtbuild.model.structure import op
from trtbuild.shapes.feeds import Array

GROUP_NORMS = ("GroupNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class Grouped:
    x: ir.Value
    """With its channels on axis 1."""
    groups: int
    epsilon: float
    scale: Array
    bias: Array
    """Like the scale, a vector over the channels."""
    nodes: list[ir.Node]

    axes = (1,)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def group_norm_at(node: ir.Node, sizes: ShapeAnalysis) -> Grouped | None:
    """Return the norm that a node is the middle of, with the scales and shifts that follow it."""
    x, *weights = inputs_of(node)
    dims, (scale, bias) = sizes.dims.get(x, ()), map(sizes.constant, weights)
    if len(dims) < 2 or scale is None or bias is None or x.dtype not in FLOAT_TYPES:
        return None
    groups, nodes = node.attributes.get_int("num_groups", len(scale)), [node]
    if op(node) == "InstanceNormalization" and (ends := _regrouping(node, groups, sizes)):
        x, nodes = inputs_of(ends[0])[0], [ends[0], node, ends[1]]
    channels = sizes.dims[x][1]
    if not isinstance(channels, int) or not channels or channels % groups or channels % len(scale):
        return None
    scale, bias = (np.repeat(a.astype(np.float64), channels // len(a)) for a in (scale, bias))
    found = Grouped(x, groups, node.attributes.get_float("epsilon", 1e-5), scale, bias, nodes)
    while is_private(found.result) and (longer := _with_next(found, sizes)):
        found = longer
    return found


def _regrouping(node: ir.Node, groups: int, sizes: ShapeAnalysis) -> tuple[ir.Node, ir.Node] | None:
    """Return the Reshapes from [N, C, ...] to [N, groups, ...] and back."""
    grouped, normal = inputs_of(node)[0], node.outputs[0]
    first = grouped.producer()
    if first is None or op(first) not in RESHAPES or not is_private(normal):
        return None
    last, dims = users(normal)[0], sizes.dims.get(inputs_of(first)[0], ())
    is_restored = op(last) in RESHAPES and sizes.dims.get(last.outputs[0]) == dims
    if not is_restored or len(dims) < 2 or sizes.dims[grouped][:2] != (dims[0], groups):
        return None
    is_even = isinstance(dims[1], int) and dims[1] % groups == 0
    return (first, last) if is_even and last.graph is node.graph else None


def _with_next(found: Grouped, sizes: ShapeAnalysis) -> Grouped | None:
    node, rank = users(found.result)[0], len(sizes.dims[found.x])
    others = [value for value in node.inputs if value is not found.result]
    if op(node) not in ("Mul", "Add") or len(others) != 1 or node.graph is not found.result.graph:
        return None
    array = sizes.constant(others[0])
    along = (1, len(found.scale), *[1] * (rank - 2))
    if array is None or array.ndim > rank or not np.isfinite(array).all():
        return None
    if array.size > 1 and (1,) * (rank - array.ndim) + array.shape != along:
        return None
    by, longer = array.astype(np.float64).ravel(), replace(found, nodes=[*found.nodes, node])
    if op(node) == "Add":
        return replace(longer, bias=found.bias + by)
    return replace(longer, scale=found.scale * by, bias=found.bias * by)
