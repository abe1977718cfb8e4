"""Pooling over the whole image, and the squeeze-and-excitation that may start with it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import (
    VIEWS,
    NoMatchError,
    expect,
    inputs_of,
    is_private,
    users,
)
from trtbuild.compiler.analysis.projections import projection
from trtbuild.compiler.analysis.shape_rules import Dims, Operands
from trtbuild.compiler.fusions.conv.convolutions import weights_of
from trtbuild.compiler.fusions.conv.layouts import RANKS, Layouts, Lift, is_half, with_axes
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, op
from trtbuild.plugins.conv.conv import Conv
from trtbuild.plugins.conv.excite import MOST_UNITS, SqueezeExcite
from trtbuild.plugins.conv.excited import ExcitedConv
from trtbuild.plugins.conv.global_pool import GlobalPool
from trtbuild.plugins.spec import Operator
from trtbuild.shapes.feeds import Array

_MODES = {
    "GlobalAveragePool": "mean", "ReduceMean": "mean", "AveragePool": "mean",
    "GlobalMaxPool": "max", "ReduceMax": "max", "MaxPool": "max",
}  # fmt: skip


def global_mode(x: Operands) -> str | None:
    """Return `mean` or `max`, if the node takes that over all of each channel's pixels."""
    kind, dims = op(x.node), x.dims[0]
    if len(dims) not in RANKS:
        return None
    if kind in ("AveragePool", "MaxPool"):
        is_plain = not any(x.attribute("pads", ())) and "SAME" not in x.attribute("auto_pad", "")
        is_whole = is_plain and tuple(x.attribute("kernel_shape")) == dims[2:]
    else:
        is_whole = kind in _MODES and (
            kind.startswith("Global") or sorted(x.axes(1, ()) or ()) == [*range(2, len(dims))]
        )
    return _MODES[kind] if is_whole and len(x.node.outputs) == 1 else None


def pool_globally(x: Operands, mode: str, emit: Emitter, layouts: Layouts) -> None:
    nhwc, rank = layouts.of(emit, inputs_of(x.node)[0]), len(x.dims[0])
    axes, lift = range(1, rank - 1), Lift(rank)
    if is_half(nhwc):
        pooled = lift.back(emit, *emit.operator(GlobalPool(mode), lift.image(emit, nhwc)))
    else:
        pooled = with_axes(emit, f"Reduce{mode.title()}", nhwc, *axes)
    if x.attribute("keepdims", 1):
        layouts.made[x.node.outputs[0]] = pooled
    else:
        layouts.replaced[x.node.outputs[0]] = with_axes(emit, "Squeeze", pooled, *axes)


def is_overall_maximum(x: Operands) -> bool:
    is_float = inputs_of(x.node)[0].dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    is_scalar = not x.attribute("keepdims", 1) and not x.attribute("noop_with_empty_axes")
    return op(x.node) == "ReduceMax" and is_float and is_scalar and x.axes(1, ()) == []


def pool_everything(x: Operands, emit: Emitter, layouts: Layouts) -> None:
    """Emit the maximum that a detector takes of its boxes, to keep the classes apart in NMS.

    TensorRT-RTX fuses it with all that decodes the boxes, into a kernel that takes milliseconds.
    """
    (most,) = emit.operator(GlobalPool("max"), emit.reshape(x.node.inputs[0], 1, -1, 1, 1))
    layouts.replaced[x.node.outputs[0]] = emit.reshape(most)


@dataclass(frozen=True)
class Excitation:
    operator: SqueezeExcite
    image: ir.Value
    weights: list[Array]
    nodes: list[ir.Node]


@dataclass
class _Walk:
    """A way down from the pooled tensor, through others that hold one vector for each image."""

    dims: dict[ir.Value, Dims]
    nodes: list[ir.Node] = field(default_factory=list)

    @property
    def end(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def next(self) -> ir.Node:
        """Go through any views, and return the one node that reads the end."""
        while True:
            expect(is_private(self.end), "something else reads what it pools")
            (node,) = users(self.end)
            expect(node.graph is self.end.graph and node.outputs[0] in self.dims, "it is unknown")
            old, new = self.dims[self.end], self.dims[node.outputs[0]]
            is_vector = new[:1] == old[:1] and sum(size != 1 for size in new[1:]) <= 1
            if op(node) not in VIEWS or not is_vector:
                return node
            if op(node) == "Transpose":
                expect(node.attributes.get_ints("perm", [1])[0] == 0, "it moves the batch")
            self.nodes.append(node)

    def layer(self, depth: int) -> tuple[Array, Array]:
        """Go through a product with `depth` inputs, and return its matrix and its bias."""
        node = self.next()
        expect(node.inputs[0] is self.end, "it is not a layer")
        self.nodes.append(node)
        if op(node) == "Conv":
            weights, bias = weights_of(node)
            is_plain = set(weights.shape[2:]) == set(self.dims[self.end][2:]) == {1}
            is_plain &= not any(node.attributes.get_ints("pads", ()))
            expect(is_plain and weights.shape[1] == depth, "it is not a plain product")
            return weights.reshape(-1, depth).T, bias
        if op(node) == "MatMul" and is_private(self.end):
            add = users(self.end)[0]
            self.nodes += [add] if op(add) == "Add" and projection(add.outputs[0]) else []
        found = projection(self.end) if op(node) in ("MatMul", "Gemm") else None
        if found is None or len(found.weights) != depth or self.end not in self.dims:
            raise NoMatchError("it is not a layer")
        return found.weights, found.bias

    def activation(self) -> tuple[str, float]:
        if is_private(self.end):
            self.next()
        found = activation_of(self.end, len(self.dims[self.end]))
        self.nodes += found.nodes if found else []
        expect(self.end in self.dims, "it is unknown")
        return (found.name, found.alpha) if found else ("identity", 0.0)

    def gate(self) -> tuple[str, float]:
        """Go through the gate, and return it with the factor of its input."""
        node = self.next() if is_private(self.end) else None
        if node and op(node) == "HardSigmoid" and node.attributes.get_float("beta", 0.5) == 0.5:
            self.nodes.append(node)
            return "hard_sigmoid", 6 * node.attributes.get_float("alpha", 0.2)
        name, _ = self.activation()
        expect(name != "leaky_relu", "its gate has a slope")
        return name, 1.0


def match_excitation(pool: ir.Node, layouts: Layouts) -> Excitation:
    """Return the squeeze-and-excitation that starts with that mean over an image."""
    image, walk = inputs_of(pool)[0], _Walk(layouts.dims, [pool])
    batch, channels, *pixels = dims = layouts.dims[image]
    if not isinstance(channels, int) or not is_half(image) or walk.end not in layouts.dims:
        raise NoMatchError("our kernel cannot take its input")
    first, first_bias = walk.layer(channels)
    activation, alpha = walk.activation()
    second, second_bias = walk.layer(len(first_bias))
    gate, factor = walk.gate()
    node = walk.next()
    gates = layouts.dims[walk.end]
    if op(node) == "Expand" and layouts.dims[node.outputs[0]] == dims:
        walk.nodes.append(node)
        node = walk.next()
    is_scaling = op(node) == "Mul" and set(node.inputs) == {image, walk.end}
    expect(is_scaling and gates == (batch, channels, *(1 for _ in pixels)), "it scales another")
    expect(layouts.dims[node.outputs[0]] == dims, "it broadcasts")

    c, r = -channels % 8, -len(first_bias) % 8
    expect(not c or image in layouts.padded, "its channels are not a multiple of 8")
    expect(len(first_bias) <= MOST_UNITS, "it is too wide")
    weights = [
        np.ascontiguousarray(np.pad(array, [(0, size) for size in more]))
        for array, more in (
            (first.T, (r, c)),
            (first_bias, (r,)),
            (second.T, (c, r)),
            (second_bias, (c,)),
        )
    ]
    operator = SqueezeExcite(activation, alpha, gate, factor, constant_weights=True)
    return Excitation(operator, image, weights, [*walk.nodes, node])


def fuse_excitation(found: Excitation, emit: Emitter, layouts: Layouts) -> None:
    dims, end = layouts.dims[found.image], found.nodes[-1].outputs[0]
    lift, padded, channels = Lift(len(dims)), layouts.padded.get(found.image), dims[1]
    given = lift.image(emit, padded or layouts.of(emit, found.image))
    operator, inputs = _with_convolution(found, given, layouts) or (found.operator, [given])
    result = lift.back(emit, *emit.operator(operator, *inputs, *found.weights))
    if padded and isinstance(channels, int):
        layouts.padded[end], result = result, emit.slice(result, len(dims) - 1, 0, channels)
    layouts.made[end] = result
    if operator is not found.operator:  # Reading its shape must not keep the convolution alive.
        old = layouts.made.pop(found.image)
        layouts.absorbed |= {v: result for v, nhwc in layouts.absorbed.items() if nhwc is old}


def _with_convolution(
    found: Excitation, nhwc: ir.Value, layouts: Layouts
) -> tuple[Operator, list[ir.Value]] | None:
    """Return one operator for it and a convolution that only it reads, and that one's inputs."""
    maker, image = nhwc.producer(), found.image
    is_only = set(found.nodes).issuperset(users(image)) and not image.is_graph_output()
    conv = operator_of(maker) if is_only and image in layouts.absorbed else None
    if maker is None or not isinstance(conv, Conv) or conv.residual != "none":
        return None
    both, filters = ExcitedConv.of(conv, found.operator), constant(maker.inputs[1])
    is_suited = filters is not None and both.suits(filters.shape, len(found.weights[0]))
    return (both, inputs_of(maker)) if is_suited else None
