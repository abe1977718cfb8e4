"""The shape analysis: every tensor's dims, as expressions in the dims of the model's inputs.

The expressions hold for any input. A dim that depends on the data, or that no rule can give, is a
symbol of its own, named after the first tensor that has it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.loop_rules import loop_dims
from trtbuild.compiler.analysis.onnx_node import OnnxNode, ShapeError
from trtbuild.compiler.analysis.shape_rules import Dims, Operands, Partial, data_limits, output_dims
from trtbuild.compiler.analysis.value_rules import small_contents, value_limits
from trtbuild.model.dependence import (
    MAX_SHAPE_TENSOR,
    analyse,
    mode_inputs,
    size_tensors,
)
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, constant, name_of, op, subgraphs
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import Bounds, maximum, minimum
from trtbuild.shapes.ranges import Range, Shape, Span
from trtbuild.shapes.symbolic import Expr, Size, parts, substitute, symbols

_CACHE = "trtbuild.shapes"
_FOLDED = 1 << 16
"""The most elements that are worked out from constants."""


def revision(model: ir.Model) -> object:
    """Return something that compares equal for as long as the graph is not edited."""
    graph = model.graph
    nodes = [*all_nodes(graph)]
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in nodes for v in n.outputs)]
    return (
        [(node, node.inputs, *node.attributes.values()) for node in nodes],
        [(v.name, v.dtype, v.shape and v.shape.dims, v.const_value) for v in values],
        [*graph.outputs],
    )


def shapes_of(model: ir.Model, within: Mapping[str, Range] | None = None) -> ShapeAnalysis:
    """Return the analysis of a typed model as it is now, which is redone only after an edit.

    With a profile as `within`, the expressions are simpler, and hold only inside it.
    """
    now = revision(model)
    if model.meta.get(_CACHE, (None,))[0] != now:
        model.meta[_CACHE] = now, {}
    known: dict[object, ShapeAnalysis] = model.meta[_CACHE][1]
    if (key := tuple((within or {}).items())) not in known:
        known[key] = ShapeAnalysis(model, within)
    return known[key]


class ShapeAnalysis:
    """What is known of each tensor's dims, and of the contents of the small ones."""

    def __init__(
        self, model: ir.Model, within: Mapping[str, Range] | None = None, *, fetching: bool = False
    ) -> None:
        """Analyse it. With `fetching`, the host reads sizes and modes as a bundle runs."""
        self.dims: dict[ir.Value, Dims] = {}
        self.contents: dict[ir.Value, Array] = {}
        """Arrays of objects where they hold expressions."""
        self.origins: dict[Expr, ir.Value] = {}
        self.limits: dict[Expr, tuple[Size, Size | None]] = {}
        """What is proved of the symbols that depend on the data."""
        self.fetched: set[ir.Value] = set()
        """The tensors of sizes that are read from the device. Each element is a symbol."""
        self._fetchable = {*size_tensors(model.graph)} if fetching else ()
        self._opsets, self._inputs = model.opset_imports, {*model.graph.inputs}
        self._simplified = self.bounds(within).simplified if within else lambda number: number
        shape_inputs = [*analyse(model.graph).shape_inputs]
        shape_inputs += mode_inputs(model.graph) if fetching else ()
        named: dict[object, Expr] = {}
        for value in model.graph.inputs:
            if value.shape is not None:
                self.dims[value] = tuple(
                    dim if isinstance(dim, int) else named.setdefault(dim, self.symbol(value, axis))
                    for axis, dim in enumerate(value.shape)
                )
            if value.name in shape_inputs:
                self.name_elements(value)
        self.walk(model.graph)

    def declare_ranks(self) -> None:
        """Note on each tensor what is known here, which is more than ONNX's inference finds."""
        for value, dims in self.dims.items():
            if value.producer():
                value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in dims)

    def static(self, value: ir.Value) -> tuple[int, ...] | None:
        dims = self.dims.get(value)
        sizes = tuple(dim for dim in dims or () if isinstance(dim, int))
        return sizes if sizes == dims else None

    def constant(self, value: ir.Value | None) -> Array | None:
        array = None if value is None else self.contents.get(value)
        return None if array is None or array.dtype == object else array

    def operands(self, node: ir.Node) -> Operands | None:
        if any(value is not None and value not in self.dims for value in node.inputs):
            return None
        dims = [() if value is None else self.dims[value] for value in node.inputs]
        return Operands(node, dims, [self.contents.get(v) if v else None for v in node.inputs])

    def inner_symbols(self, sizes: Iterable[Size]) -> set[Expr]:
        """Return the symbols that the model's inputs do not give."""
        return {symbol for symbol in symbols(sizes) if self.origins[symbol] not in self._inputs}

    @functools.cached_property
    def broadcasts(self) -> list[tuple[Size, Size]]:
        """Each pair of sizes that are broadcast together, both ways round."""
        found = parts(dim for dims in self.dims.values() for dim in dims)
        pairs = [e.args for e in sorted(found, key=lambda e: e.serial) if e.op == "broadcast"]
        return [pair for a, b in pairs for pair in ((a, b), (b, a))]

    def bounds(
        self,
        profile: Mapping[str, Range],
        observed: Callable[[ir.Value], Range | None] = lambda value: None,
        chosen: Mapping[Expr, Span] | None = None,
    ) -> Bounds:
        """Return bounds over a profile. `observed` gives those not `chosen` and not proved."""

        def known(symbol: Expr) -> tuple[Size, Size] | None:
            if chosen and symbol in chosen:
                return chosen[symbol].min, chosen[symbol].max
            value, index = self.origins[symbol], symbol.args[1]
            low, high = self.limits.get(symbol, (None, None))
            if high is not None:
                return low or 0, high
            seen = profile.get(name_of(value)) if value in self._inputs else observed(value)
            seen = seen.values if seen and symbol.op == "value" else seen
            return (seen.min[index] if low is None else low, seen.max[index]) if seen else None

        return Bounds(known)

    def at(
        self,
        sizes: Iterable[Size],
        given: Mapping[str, Range],
        otherwise: Callable[[Expr], int],
        chosen: Mapping[Expr, Span] | None = None,
    ) -> Shape:
        """Return those sizes at the opt of `given`. `otherwise` settles a symbol that it lacks."""

        def typical(symbol: Expr) -> int:
            if chosen and symbol in chosen:
                return chosen[symbol].opt
            seen, index = given.get(name_of(self.origins[symbol])), symbol.args[1]
            seen = seen.values if seen and symbol.op == "value" else seen
            if seen and index < len(seen.opt):
                return int(seen.opt[index])
            most = self.limits.get(symbol, (0, None))[1]
            return otherwise(symbol) if most is None else int(substitute(most, typical))

        return tuple(substitute(size, typical) for size in sizes)

    def symbol(self, value: ir.Value, index: int, kind: str = "dim") -> Expr:
        symbol = Expr(kind, name_of(value), index)
        self.origins[symbol] = value
        return symbol

    def name_elements(self, value: ir.Value) -> list[Expr]:
        shape = self.static(value)
        if shape is None or not 0 < math.prod(shape) <= MAX_SHAPE_TENSOR:
            return []
        elements = [self.symbol(value, n, "value") for n in range(math.prod(shape))]
        self.contents[value] = np.array(elements, object).reshape(shape)
        return elements

    def _fetch(self, value: ir.Value) -> None:
        low, high = value_limits(value, self.dims, self.contents)
        for symbol in self.name_elements(value):
            self.fetched.add(value)
            if low is not None:
                self.limits[symbol] = low, high

    def walk(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            assert value.const_value is not None
            self.dims[value] = tuple(value.const_value.shape.numpy())
            if value.const_value.size <= _FOLDED and value.dtype != ir.DataType.STRING:
                self.contents[value] = np.asarray(constant(value))
        for node in graph:
            x = self.operands(node)
            found: Sequence[Partial | None] | None
            if op(node) in ("If", "Loop"):
                found = self._branches(node) if op(node) == "If" else loop_dims(self, node)
            else:
                found = self._infer(x) if x else None
            for value, dims in zip(node.outputs, found or [None] * len(node.outputs), strict=True):
                self._settle(value, dims, x)
            if x and not subgraphs(node):
                self._evaluate(x)
            for value in (value for value in node.outputs if value in self._fetchable):
                self._fetch(value)

    def _settle(self, value: ir.Value, dims: Partial | None, x: Operands | None) -> None:
        if dims is None:
            if value.shape is None or not isinstance(value.type, ir.TensorType | None):
                return
            is_trusted = not (x and x.node.domain)  # Declared sizes are often the traced ones.
            dims = [dim if isinstance(dim, int) and is_trusted else None for dim in value.shape]
        self.dims[value] = tuple(
            self.symbol(value, axis) if dim is None else self._simplified(dim)
            for axis, dim in enumerate(dims)
        )
        for axis in (axis for axis, dim in enumerate(dims) if dim is None):
            if x and (limits := data_limits(x, axis)):
                self.limits[self.symbol(value, axis)] = limits

    def _infer(self, x: Operands) -> Sequence[Partial | None] | None:
        if operator := operator_of(x.node):
            indices = operator.shape_inputs(len(x.dims))
            values = [x.numbers(index) for index in indices]
            if None in values:
                return None
            dims = [shape for index, shape in enumerate(x.dims) if index not in indices]
            shapes = [tuple(shape) for shape in operator.output_shapes(dims, values)]
            for output in operator.counted:
                symbol = self.symbol(x.node.outputs[output], 0)
                self.limits[symbol] = 0, shapes[output][0]
                shapes[output] = (symbol, *shapes[output][1:])
            return shapes
        return output_dims(x) or self._by_name(x)

    def _by_name(self, x: Operands) -> list[Partial | None] | None:
        """Return what ONNX's own inference gives, which carries named dims through."""
        names = {dim: f"d{dim.serial}" for dims in x.dims for dim in dims if isinstance(dim, Expr)}
        sizes: dict[object, Size] = {name: dim for dim, name in names.items()}
        named = [tuple(dim if isinstance(dim, int) else names[dim] for dim in d) for d in x.dims]
        try:
            found = OnnxNode(x.node, self._opsets).infer(
                named, [*map(self.constant, x.node.inputs)]
            )
        except ShapeError:
            return None  # In a branch that is never taken, perhaps.
        return [
            None if dims is None else [d if isinstance(d, int) else sizes.get(d) for d in dims]
            for dims in found
        ]

    def _branches(self, node: ir.Node) -> list[Partial | None]:
        for branch in subgraphs(node):
            self.walk(branch)
        found: list[Partial | None] = []
        ends = zip(*(branch.outputs for branch in subgraphs(node)), strict=True)
        for value, (a, b) in zip(node.outputs, ends, strict=True):
            if a not in self.dims or b not in self.dims or len(self.dims[a]) != len(self.dims[b]):
                found.append(None)
                continue
            pairs = list(zip(self.dims[a], self.dims[b], strict=True))
            found.append([m if m == n else None for m, n in pairs])
            for axis, (m, n) in enumerate(pairs):
                if m != n:
                    self.limits[self.symbol(value, axis)] = minimum(m, n), maximum(m, n)
        return found

    def _evaluate(self, x: Operands) -> None:
        node, shapes = x.node, [self.static(value) for value in x.node.outputs]
        largest = max(math.inf if shape is None else math.prod(shape) for shape in shapes)
        if (small := small_contents(x, shapes[0], self._simplified)) is not None:
            self.contents[node.outputs[0]] = small
            return
        arrays = [self.constant(value) for value in node.inputs]
        known = all(v is None or a is not None for v, a in zip(node.inputs, arrays, strict=True))
        if known and largest <= _FOLDED and "quantize" not in node.op_type.lower():
            results = OnnxNode(node, self._opsets).evaluate(arrays) or []
            for value, shape, array in zip(node.outputs, shapes, results, strict=False):
                if array.shape == shape and array.dtype != object:
                    self.contents[value] = array
