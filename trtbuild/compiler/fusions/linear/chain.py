"""Follow a product with constant weights through the nodes that its epilogue can take."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import (
    NoMatchError,
    expect,
    inputs_of,
    is_private,
    source,
    users,
)
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import ancestors, constant, input_at, is_named, op
from trtbuild.plugins.linear.linear import TYPES
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class Chain:
    """A product, and the nodes after it that are folded into it so far."""

    x: ir.Value
    weights: Array
    """[N,K], in the graph's type until a scale is folded in."""
    bias: Array
    nodes: tuple[ir.Node, ...]
    end: ir.Value
    activation: str = "identity"
    alpha: float = 0.0
    residual: ir.Value | None = None
    values: Chain | None = None
    """The product by which a gate's activation is multiplied."""
    scales: Array | None = None
    """By column, where the weights are quantised levels."""

    def part(self, low: int, high: int, end: ir.Value) -> Chain:
        """Return the product that gives those of its columns."""
        scales = None if self.scales is None else self.scales[low:high]
        return Chain(self.x, self.weights[low:high], self.bias[low:high], (), end, scales=scales)


def is_product(node: ir.Node) -> bool:
    weights = constant(node.inputs[1]) if op(node) in ("MatMul", "Gemm") else None
    return weights is not None and weights.ndim == 2 and constant(node.inputs[0]) is None


@dataclass
class Reader:
    sizes: ShapeAnalysis
    spared: Collection[str]
    taken: set[ir.Node] = field(default_factory=set)

    def read(self, node: ir.Node) -> Chain:
        """Return the longest chain that holds the product."""
        chain = self._affine(self._start(node))
        if gated := self._gated_halves(chain) or self._gated_pair(chain):
            return self._upcast(gated)
        chain = self._residual(chain)
        if (active := self._activated(chain)) is not chain:
            return self._upcast(active)
        wide = self._upcast(chain)
        return wide if chain.residual else self._residual(wide)

    def _start(self, node: ir.Node) -> Chain:
        x, weights, result = inputs_of(node)[0], constant(node.inputs[1]), node.outputs[0]
        assert weights is not None
        expect(weights.dtype.name in TYPES, f"it is in {weights.dtype.name}")
        expect(x in self.sizes.dims and result in self.sizes.dims, "its shapes are not known")
        expect(not node.attributes.get_int("transA", 0), "its input is transposed")
        weights = weights if node.attributes.get_int("transB", 0) else weights.T
        expect(weights.size, "its weights are empty")
        bias = self._by_column(given, result) if (given := input_at(node, 2)) else np.zeros(1)
        expect(bias is not None, "its bias is not one constant for each column")
        assert bias is not None
        chain = Chain(x, weights, np.zeros(len(weights)), (node,), result)
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        scaled = _folded(chain, np.array([alpha]), beta * bias)
        expect(scaled, "its scale cannot go into its weights")
        return scaled or chain

    def _by_column(self, value: ir.Value, like: ir.Value) -> Array | None:
        array, dims = constant(value), self.sizes.dims[like]
        if array is None or array.ndim > len(dims) or array.size != (array.shape or (1,))[-1]:
            return None
        return array.astype(np.float64).ravel() if array.size in (1, dims[-1]) else None

    def _viewed(self, chain: Chain) -> Chain:
        """Go on through the views that keep the last axis."""
        while is_private(chain.end) and op(view := users(chain.end)[0]) in RESHAPES:
            dims = self.sizes.dims.get(view.outputs[0], ())
            is_own = view.graph is chain.end.graph and self._may_take(view)
            if not is_own or dims[-1:] != (len(chain.weights),):
                break
            chain = _past(chain, view)
        return chain

    def _may_take(self, *nodes: ir.Node) -> bool:
        values = [value for node in nodes for value in node.outputs]
        is_known = all(value in self.sizes.dims for value in values)
        return is_known and self.taken.isdisjoint(nodes) and not is_named(values, self.spared)

    def _next(self, chain: Chain, *kinds: str) -> tuple[Chain, ir.Value] | None:
        """Return the chain past the one node that reads its end, and that node's other input."""
        chain = self._viewed(chain)
        if not is_private(chain.end) or op(node := users(chain.end)[0]) not in kinds:
            return None
        first, *rest = inputs_of(node)
        is_first, same = first is chain.end, self.sizes.dims.get(node.outputs[0])
        is_own = node.graph is chain.end.graph and self._may_take(node)
        if not is_own or same != self.sizes.dims[chain.end] or chain.end in rest[:is_first]:
            return None
        if not is_first and op(node) not in ("Add", "Mul"):
            return None
        return _past(chain, node), rest[0] if is_first and rest else first

    def _affine(self, chain: Chain) -> Chain:
        while found := self._next(chain, "Add", "Sub", "Mul", "Div"):
            longer, numbers = found[0], self._by_column(found[1], found[0].end)
            if numbers is None:
                break
            kind, one = op(longer.nodes[-1]), np.ones(1)
            with np.errstate(all="ignore"):
                scale = {"Mul": numbers, "Div": 1 / numbers}.get(kind, one)
            shift = {"Add": numbers, "Sub": -numbers}.get(kind, 0 * one)
            if not (folded := _folded(longer, scale, shift)):
                break
            chain = folded
        return chain

    def _activated(self, chain: Chain) -> Chain:
        viewed = self._viewed(chain)
        rank = len(self.sizes.dims[viewed.end])
        found = activation_of(viewed.end, rank, may_upcast=not chain.residual)
        if not found or found.name == "identity" or not self._may_take(*found.nodes):
            return chain
        return replace(_past(viewed, *found.nodes), activation=found.name, alpha=found.alpha)

    def _upcast(self, chain: Chain) -> Chain:
        found = self._next(chain, "Cast") if not chain.residual else None
        return found[0] if found and found[0].end.dtype == ir.DataType.FLOAT else chain

    def _residual(self, chain: Chain) -> Chain:
        if len(chain.weights) % 8 or not (found := self._next(chain, "Add")):
            return chain
        longer, other = found
        dims, own = self.sizes.dims.get(other, ()), self.sizes.dims[longer.end]
        while dims[:1] == (1,):
            dims = dims[1:]
        if not dims or dims != own[-len(dims) :]:
            return chain
        made = {value for node in longer.nodes[:-1] for value in node.outputs}
        is_measured = any(len(value.consumers()) > len(users(value)) for value in made)
        if is_measured and made & ancestors([other], lambda node: True):
            return chain  # The residual is shaped after the product.
        return replace(longer, residual=other)

    def _gate(self, gate: Chain, values: Chain) -> Chain | None:
        found, values = self._next(self._activated(gate), "Mul"), self._viewed(values)
        if not found or found[1] is not values.end or not is_private(values.end):
            return None
        is_alike = self.sizes.dims[values.end] == self.sizes.dims[found[0].end]
        return replace(found[0], values=values) if is_alike else None

    def _gated_pair(self, chain: Chain) -> Chain | None:
        """Return it with the other product of its input that a Mul joins it to."""
        if not (found := self._next(self._activated(chain), "Mul")):
            return None
        x, pending = source(chain.x, RESHAPES), [source(chain.x, RESHAPES)]
        for value in pending:
            for node in users(value):
                if node.graph is not x.graph or node.inputs[0] is not value:
                    continue
                if op(node) in RESHAPES:
                    pending.append(node.outputs[0])
                elif node is not chain.nodes[0] and (other := self._like(node, chain)):
                    ends = self._next(self._activated(other), "Mul")
                    if ends and ends[0].end is found[0].end:
                        return self._gate(chain, other) or self._gate(other, chain)
        return None

    def _like(self, node: ir.Node, chain: Chain) -> Chain | None:
        weights = constant(node.inputs[1]) if is_product(node) else None
        if weights is None or weights.size != chain.weights.size or not self._may_take(node):
            return None
        try:
            other = self._affine(self._start(node))
        except NoMatchError:
            return None
        return other if other.weights.shape == chain.weights.shape else None

    def _gated_halves(self, chain: Chain) -> Chain | None:
        """Return it as a gated pair, if its two halves are split off and then joined by a Mul."""
        if any(op(node) in RESHAPES for node in chain.nodes):
            return None  # That view is of both halves, so the result would not fit it.
        half = len(chain.weights) // 2
        cuts = [] if chain.end.is_graph_output() else users(chain.end)
        spans = {span: v for node in cuts for v, span in self._spans(node, chain.end)}
        is_split = sum(len(node.outputs) for node in cuts) == 2 and self._may_take(*cuts)
        if not is_split or spans.keys() != {(0, half), (half, len(chain.weights))}:
            return None
        a, b = (chain.part(low, high, value) for (low, high), value in spans.items())
        gated = self._gate(a, b) or self._gate(b, a)
        return gated and replace(gated, nodes=(*chain.nodes, *cuts, *gated.nodes))

    def _spans(self, node: ir.Node, whole: ir.Value) -> list[tuple[ir.Value, tuple[Any, ...]]]:
        """Return the node's results, each with the columns of `whole` that it is."""
        x = self.sizes.operands(node) if node.graph is whole.graph else None
        if not x or node.inputs[0] is not whole or not self._may_take(node):
            return []
        last, widths = len(x.dims[0]) - 1, [self.sizes.dims[v][-1:] for v in node.outputs]
        if op(node) == "Split" and x.axis() == last and len(widths) == 2:
            return [
                (node.outputs[0], (0, *widths[0])),
                (node.outputs[1], (*widths[0], x.dims[0][-1])),
            ]
        if op(node) == "Slice" and x.axes(3) == [last] and x.numbers(4, default=[1]) == [1]:
            (start,), (width,) = x.numbers(1, "starts") or [None], widths[0]
            if isinstance(start, int) and isinstance(width, int) and start in (0, width, -width):
                return [(node.outputs[0], (abs(start), abs(start) + width))]
        return []


def _past(chain: Chain, *nodes: ir.Node) -> Chain:
    return replace(chain, nodes=(*chain.nodes, *nodes), end=nodes[-1].outputs[0])


def _folded(chain: Chain, scale: Array, shift: Array) -> Chain | None:
    """Return it scaled and shifted, unless its type cannot hold the new weights as finely."""
    if chain.scales is not None:
        found = replace(chain, scales=chain.scales * scale, bias=chain.bias * scale + shift)
        return found if np.isfinite(scale).all() and np.isfinite(shift).all() else None
    assert chain.x.dtype is not None
    dtype, weights = chain.x.dtype, chain.weights
    with np.errstate(all="ignore"):
        bias = chain.bias * scale + shift
        if (scale != 1).any():
            weights = weights.astype(np.float32) * scale[:, None].astype(np.float32)
            lost = np.linalg.norm(
                weights.astype(dtype.numpy()).astype(np.float32) - weights, axis=1
            )
            if not (lost <= float(dtype.eps) * np.linalg.norm(weights, axis=1)).all():
                return None
        is_finite = (np.abs(bias) <= float(dtype.max)).all()
    return replace(chain, weights=weights, bias=bias) if is_finite else None
