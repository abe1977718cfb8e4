"""Estimate whether a kernel of ours repays cutting a bundle's plan around it.

The nodes that our kernels can take form islands. Each tensor between an island and TensorRT is a
cut, and the island's products share the cost of its cuts.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.unit import Unit
from trtbuild.model.dependence import reads_contents
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import constant, op

LAUNCH = 2.0
"""µs for a small kernel of TensorRT's in a CUDA graph, on an H100."""
BYTES_PER_MICROSECOND = 2.5e6
_PRODUCTS = {"MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU"}
_OTHERS = {
    *ELEMENTWISE, *RESHAPES, "Transpose", "Slice", "Split", "Concat", "Expand", "Pad", "Gather",
    "Softmax", "ReduceMean", "LayerNormalization", "RMSNormalization", "GroupNormalization",
    "InstanceNormalization", "BatchNormalization", "RotaryEmbedding", "MaxPool", "AveragePool",
    "GlobalAveragePool", "Resize", "Swish", "QuantizeLinear", "DequantizeLinear",
    "Tile", "CumSum", "ReduceSum", "ReduceMax", "ReduceL2", "LogSoftmax", "DepthToSpace",
    "SpaceToDepth", "GatherND", "GatherElements", "GlobalMaxPool",
}  # fmt: skip


class _Islands:
    def __init__(self, unit: Unit) -> None:
        self._sizes, self._profile = unit.shapes, unit.profile
        self.charge: dict[ir.Node, float] = {}
        """What a region that holds the node must save, in µs."""
        self._placed = _on_the_device(unit.model.graph, self._sizes)
        self._may_be_ours = set(filter(_may_be_ours, self._placed))
        for node in unit.model.graph:
            if node in self._may_be_ours and node not in self.charge:
                self._survey(node)

    def elements(self, value: ir.Value) -> int:
        dims = self._sizes.dims.get(value, ())
        return math.prod(self._sizes.at(dims, self._profile, lambda _: 1))

    def _survey(self, first: ir.Node) -> None:
        island, cuts = [first], set[ir.Value]()
        self.charge[first] = 0
        for node in island:
            for value, other in _neighbours(node):
                if other in self._may_be_ours and other not in self.charge:
                    self.charge[other] = 0
                    island.append(other)
                elif other in self._placed and other not in self._may_be_ours:
                    cuts.add(value)
        cost = sum(LAUNCH + 4 * self.elements(value) / BYTES_PER_MICROSECOND for value in cuts)
        sharing = sum(op(node) in _PRODUCTS or is_ours(node) for node in island)
        # Among others of ours, leaving a region would itself make a plan.
        self.charge |= dict.fromkeys(island, cost / max(sharing, 1) - LAUNCH * (sharing > 1))


def _on_the_device(graph: ir.Graph, sizes: ShapeAnalysis) -> set[ir.Node]:
    """Return the nodes that depend on what the inputs hold, and not only on their shapes."""
    found, moving = set[ir.Node](), {v for v in graph.inputs if v not in sizes.contents}
    for node in graph:
        if reads_contents(node) and not moving.isdisjoint(node.inputs):
            found.add(node)
            moving.update(node.outputs)
    return found


def _may_be_ours(node: ir.Node) -> bool:
    if op(node) == "Conv":
        return constant(node.inputs[1]) is not None
    return is_ours(node) or op(node) in _PRODUCTS or op(node) in _OTHERS


def _neighbours(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Node | None]]:
    yield from ((value, value.producer()) for value in node.inputs if value)
    yield from ((value, user) for value in node.outputs for user in value.consumers())


def _islands(unit: Unit) -> _Islands:
    if _Islands not in unit.notes:
        unit.notes[_Islands] = _Islands(unit)
    found: _Islands = unit.notes[_Islands]
    return found


def elements(unit: Unit, value: ir.Value) -> int:
    """Return the size at opt of a tensor that the graph had when this pass first asked."""
    return _islands(unit).elements(value)


def repays(unit: Unit, nodes: Collection[ir.Node], saves: float = 0.0) -> bool:
    """Return whether ours should replace those nodes, if it takes `saves` µs less than TensorRT."""
    if not unit.policy.estimates:
        return False
    charge = _islands(unit).charge
    return saves >= min((charge[node] for node in nodes if node in charge), default=0)


def favours_a_bundle(unit: Unit) -> bool:
    """Return whether this is a stock plan of many products, nearly all of which ours would take."""
    is_stock = not unit.is_bundle and unit.options.families() is None
    if not (is_stock and unit.backend.is_rtx and unit.is_estimable):
        return False
    charge, products = _Islands(unit).charge, unit.nodes(*_PRODUCTS)
    return sum(charge.get(node, 1) <= 0 for node in products) >= max(0.8 * len(products), 8)
