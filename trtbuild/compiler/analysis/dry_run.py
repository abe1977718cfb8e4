"""The shape analysis at one point, where it can also tell that a node does not run.

It takes milliseconds at sizes that would take the CPU minutes and gigabytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.onnx_node import OnnxNode, ShapeError
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.analysis.value_rules import small_contents
from trtbuild.model.dependence import analyse, reads_contents, shape_operands
from trtbuild.model.structure import all_nodes, ancestors, constant, describe, name_of, op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Point, Shape, format_shape

_MAX_ELEMENTS = 1 << 20
_WINDOWED = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"}


@dataclass
class Trace:
    shapes: dict[ir.Value, Shape] = field(default_factory=dict)
    contents: dict[ir.Value, Array] = field(default_factory=dict)
    fault: str | None = None
    """The first node that cannot run, and why."""
    complete: bool = True
    """Whether every shape could be worked out."""


class DryRun:
    """A tracer of concrete shapes through a model whose types have been inferred."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        nodes = list(all_nodes(model.graph))
        self._onnx = {node: OnnxNode(node, model.opset_imports) for node in nodes}
        wanted = [value for node in nodes for value in shape_operands(node)]
        wanted += [
            v for n in nodes if op(n) in ("If", "Gather") and (v := n.inputs[-1]) is not None
        ]
        self._wanted = ancestors(wanted, reads_contents)
        self._on_data = analyse(model.graph).on_data

    def trace(self, point: Point) -> Trace:
        trace = Trace()
        for value in self._graph.inputs:
            name, shape = name_of(value), point.shapes[name_of(value)]
            trace.shapes[value] = shape
            dtype = value.dtype.numpy() if value.dtype else np.dtype(object)
            if name in point.values:
                trace.contents[value] = np.array(point.values[name], dtype).reshape(shape)
            elif dtype.kind == "i" and not self._on_data and math.prod(shape) <= _MAX_ELEMENTS:
                # Enough to find positions that are counted from token ids and outrun their table.
                trace.contents[value] = np.zeros(shape, dtype)
        self._walk(self._graph, trace)
        return trace

    def _walk(self, graph: ir.Graph, trace: Trace) -> None:
        for value in graph.initializers.values():
            self._set_constant(value, trace)
        for node in graph:
            try:
                self._step(node, trace)
            except ShapeError as error:
                shapes = [trace.shapes[value] for value in node.inputs if value in trace.shapes]
                listing = " and ".join(map(format_shape, shapes))
                trace.fault = f"{describe(node)} cannot take {listing}: {error}"
            if trace.fault:
                return
            trace.complete &= all(value in trace.shapes for value in node.outputs if value.uses())
        trace.complete &= all(value in trace.shapes for value in graph.outputs)

    def _set_constant(self, value: ir.Value, trace: Trace) -> None:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            trace.shapes[value] = tuple(tensor.shape.numpy())
            if value in self._wanted and (array := constant(value)) is not None:
                trace.contents[value] = array

    def _step(self, node: ir.Node, trace: Trace) -> None:
        if op(node) == "Constant":
            return self._set_constant(node.outputs[0], trace)
        if any(value is not None and value not in trace.shapes for value in node.inputs):
            return None
        shapes = [None if value is None else trace.shapes[value] for value in node.inputs]
        contents = [None if value is None else trace.contents.get(value) for value in node.inputs]
        if op(node) == "If":
            return None if contents[0] is None else self._branch(node, bool(contents[0]), trace)

        for value, dims in zip(node.outputs, self._onnx[node].infer(shapes, contents), strict=True):
            if dims is not None and all(isinstance(dim, int) for dim in dims):
                trace.shapes[value] = tuple(dim for dim in dims if isinstance(dim, int))
        result = trace.shapes.get(node.outputs[0])
        _check(node, [shape or () for shape in shapes], contents, result)
        if result is None or math.prod(result) > _MAX_ELEMENTS:
            return None
        if self._wanted.isdisjoint(node.outputs):
            return None
        x = Operands(node, [shape or () for shape in shapes], contents)
        pairs = zip(node.inputs, contents, strict=True)
        if (small := small_contents(x, result)) is not None:
            trace.contents[node.outputs[0]] = small
        elif all(value is None or array is not None for value, array in pairs):
            results = self._onnx[node].evaluate(contents) or []
            trace.contents.update(zip(node.outputs, results, strict=False))
        return None

    def _branch(self, node: ir.Node, condition: bool, trace: Trace) -> None:
        branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
        self._walk(branch, trace)
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            if inner in trace.shapes:
                trace.shapes[outer] = trace.shapes[inner]
            if inner in trace.contents:
                trace.contents[outer] = trace.contents[inner]


def _check(
    node: ir.Node, shapes: Sequence[Shape], contents: Sequence[Array | None], result: Shape | None
) -> None:
    """Raise the faults that ONNX's inference lets through."""
    kind, attributes = op(node), node.attributes
    if result is None:
        return
    if min(result, default=0) < 0 or (kind in _WINDOWED and 0 in result[2:]):
        raise ShapeError(f"its result would be {format_shape(result)}")
    if kind == "Reshape" and math.prod(result) != math.prod(shapes[0]):
        raise ShapeError(f"{math.prod(shapes[0])} elements do not make {format_shape(result)}")
    if kind == "Conv":
        channels = shapes[1][1] * attributes.get_int("group", 1)
        if shapes[0][1] != channels:
            raise ShapeError(f"it needs {channels} channels")
        _check_window(node, shapes[0], shapes[1][2:])
    elif kind in _WINDOWED - {"ConvTranspose"} and not attributes.get_int("ceil_mode", 0):
        _check_window(node, shapes[0], attributes.get_ints("kernel_shape", ()))
    if kind == "Gemm":
        left = shapes[0][0 if attributes.get_int("transA", 0) else 1]
        right = shapes[1][1 if attributes.get_int("transB", 0) else 0]
        if left != right:
            raise ShapeError(f"the inner sizes {left} and {right} differ")
    if kind == "Gather" and (indices := contents[1]) is not None and indices.size:
        size = shapes[0][attributes.get_int("axis", 0)]
        if not -size <= indices.min() <= indices.max() < size:
            raise ShapeError(f"index {np.abs(indices).max()} is outside an axis of size {size}")


def _check_window(node: ir.Node, image: Shape, window: Sequence[int]) -> None:
    if node.attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        return
    rank = len(window)
    pads = node.attributes.get_ints("pads") or [0] * 2 * rank
    dilations = node.attributes.get_ints("dilations") or [1] * rank
    for axis, (size, kernel) in enumerate(zip(image[2:], window, strict=True)):
        if size + pads[axis] + pads[rank + axis] <= dilations[axis] * (kernel - 1):
            raise ShapeError("the padded input is smaller than the kernel")
