"""A convolution with the padding before it, and the activation and the residual after it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of, is_private, users
from trtbuild.compiler.analysis.projections import is_plain_gemm
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv.layouts import RANKS, Layouts, Lift
from trtbuild.compiler.fusions.conv.transposed import Blocks, as_convolution
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.conv.conv import Conv
from trtbuild.plugins.conv.tiling import is_stem
from trtbuild.shapes.feeds import Array

_LONG = 1024


@dataclass(frozen=True)
class Layer:
    """Our convolution with its operands, and the nodes that it stands for."""

    operator: Conv
    image: ir.Value
    filters: Array
    bias: Array
    residual: ir.Value | None
    nodes: list[ir.Node]
    lift: Lift
    blocks: Blocks | None

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def weights_of(node: ir.Node) -> tuple[Array, Array]:
    """Return the constant filters and bias of a convolution."""
    weights, bias = constant(node.inputs[1]), constant(input_at(node, 2))
    if weights is None or (bias is None and input_at(node, 2)):
        raise NoMatchError("its weights are not constant")
    count = weights.shape[op(node) == "ConvTranspose"]
    return weights, np.zeros(count, weights.dtype) if bias is None else bias


def match_convolution(x: Operands, layouts: Layouts, dtype: ir.DataType) -> Layer:
    node, rank, groups = x.node, len(x.dims[0]), x.attribute("group", 1)
    expect(rank in RANKS, "it has more than two dimensions")
    expect(inputs_of(node)[0].dtype == dtype, f"it is not in {dtype.numpy().name}")
    weights, bias = weights_of(node)
    lift = Lift(rank, 1 if groups == 1 else 2)  # The depthwise kernel reuses rows.
    image, blocks = inputs_of(node)[0], None
    if op(node) == "ConvTranspose":
        filters, pads, blocks = as_convolution(x, weights, lift)
        operator, bias = Conv(pads=pads, constant_weights=True), np.resize(bias, blocks.count)
    else:
        strides, pads, dilations = lift.window(x, weights.shape[2:])
        image, more = _unpadded(image, layouts)
        pads = tuple(a + b for a, b in zip(pads, lift.sizes(more, 0), strict=True))
        operator = Conv(strides, pads, dilations, groups=groups, constant_weights=True)
        filters = weights.reshape(*weights.shape[:2], *lift.sizes(weights.shape[2:]))
        filters = filters.transpose(0, 2, 3, 1)

    # Kernels are fastest with multiples of 8, so channels are added where the groups allow it.
    is_depthwise = groups == len(filters) > 1 and filters.shape[3] == 1
    is_padded = image in layouts.padded
    extra = -len(filters) % 8 if groups == 1 or (is_depthwise and is_padded) else 0
    unused = -filters.shape[3] % 8 if groups == 1 and is_padded else 0
    operator = replace(operator, groups=groups + extra * is_depthwise)
    filters = np.pad(filters, [(0, extra), (0, 0), (0, 0), (0, unused)])

    nodes, residual = [node], None
    for place in ("before", "activation", "after"):
        end = nodes[-1].outputs[0]
        if place == "activation":
            if found := activation_of(end, rank):
                operator = replace(operator, activation=found.name, alpha=found.alpha)
                nodes += found.nodes
        elif not (residual or blocks) and (residual := residual_of(end, layouts, bool(extra))):
            operator = replace(operator, residual=place)
            nodes += users(end)
    filters, bias = np.ascontiguousarray(filters), np.pad(bias, (0, extra))
    return Layer(operator, image, filters, bias, residual, nodes, lift, blocks)


def _unpadded(image: ir.Value, layouts: Layouts) -> tuple[ir.Value, list[int]]:
    """Return what it is made from by putting zeros around its pixels, and how many."""
    node, rank = image.producer(), len(layouts.dims[image])
    if node and op(node) == "Pad" and node.attributes.get_string("mode", "constant") == "constant":
        given, pads, fill = inputs_of(node)[0], *(constant(input_at(node, n)) for n in (1, 2))
        is_zero = not input_at(node, 2) if fill is None else not fill.any()
        if pads is not None and is_zero and not input_at(node, 3) and given in layouts.dims:
            sides = pads.reshape(2, rank)
            if sides.min() >= 0 and not sides[:, :2].any():
                return given, sides[:, 2:].ravel().tolist()
    return image, [0, 0] * (rank - 2)


def residual_of(value: ir.Value, layouts: Layouts, is_padded: bool = False) -> ir.Value | None:
    """Return the residual that is added to it, if that is ready and of the same shape."""
    user = users(value)[0] if is_private(value) else None
    if user is None or op(user) != "Add" or user.graph is not value.graph:
        return None
    other = user.inputs[user.inputs[0] is value]
    is_ready = other in layouts.padded if is_padded else layouts.has(other)
    return other if other and is_ready and layouts.dims[other] == layouts.dims.get(value) else None


def fuse_convolution(layer: Layer, emit: Emitter, layouts: Layouts) -> None:
    operator, image, filters, lift = layer.operator, layer.image, layer.filters, layer.lift
    count = layouts.dims[layer.nodes[0].outputs[0]][1]
    assert isinstance(count, int)

    def nhwc(value: ir.Value, channels: int) -> ir.Value:
        is_padded = value in layouts.padded and channels != layouts.dims[value][1]
        return lift.image(emit, layouts.padded[value] if is_padded else layouts.of(emit, value))

    is_first = operator.groups == 1 and not layouts.has(image) and lift.rank == 4
    if is_first and image.dtype != ir.DataType.FLOAT and is_stem(operator, filters.shape):
        cast = image.producer()  # The kernel rounds FP32 pixels itself.
        is_cast = cast and op(cast) == "Cast" and inputs_of(cast)[0].dtype == ir.DataType.FLOAT
        given = inputs_of(cast)[0] if cast and is_cast else image
        operator = replace(operator, channels_first=True)
    else:
        given = nhwc(image, filters.shape[3] * operator.groups)
    added = [nhwc(layer.residual, len(filters))] if layer.residual else []
    (result,) = emit.operator(operator, given, filters, layer.bias, *added)
    layouts.changes += [result] if operator.channels_first else []
    if blocks := layer.blocks:
        whole = emit.slice(result, 3, 0, blocks.count) if len(filters) > blocks.count else result
        result = blocks.spread(emit, whole)
    result = lift.back(emit, result)
    if len(filters) > count and not blocks:
        layouts.padded[layer.result], result = result, emit.slice(result, lift.rank - 1, 0, count)
    for value in (node.outputs[0] for node in layer.nodes):
        layouts.dims.setdefault(value, layouts.dims[layer.nodes[0].outputs[0]])
        layouts.absorbed[value] = result
    layouts.made[layer.result] = result


def fuse_long_product(x: Operands, emit: Emitter) -> None:
    """Replace a Gemm with long sums, where tensor cores round most, by our FP32 convolution."""
    weights, bias = constant(x.node.inputs[1]), constant(input_at(x.node, 2))
    if weights is None or bias is None or weights.dtype != np.float32 or not is_plain_gemm(x.node):
        return
    weights = weights if x.attribute("transB") else np.ascontiguousarray(weights.T)
    if weights.shape[1] >= _LONG and bias.shape == weights.shape[:1]:
        rows = emit.reshape(x.node.inputs[0], -1, 1, 1, weights.shape[1])
        (result,) = emit.operator(Conv(), rows, weights[:, None, None], bias)
        emit.editor.replace(x.node.outputs[0], emit.reshape(result, -1, len(weights)))
