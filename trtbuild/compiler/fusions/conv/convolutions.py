"""A convolution with the activation and the residual that follow it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of, only_user
from trtbuild.compiler.analysis.projections import is_plain_gemm
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv.layouts import Layouts, window_of
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.conv.conv import Conv
from trtbuild.plugins.conv.tiling import is_stem
from trtbuild.shapes.ranges import Shape

CanRun = Callable[[Conv, Shape], bool]
"""Whether there is a kernel for a convolution with filters of that shape."""

_LONG = 1024
_PLAIN = {"Relu": "relu", "LeakyRelu": "leaky_relu", "Sigmoid": "sigmoid"}


def _activation(value: ir.Value) -> tuple[str, float, list[ir.Node]] | None:
    if (user := only_user(value)) and op(user) in _PLAIN:
        return _PLAIN[op(user)], user.attributes.get_float("alpha", 0.01), [user]
    if user and op(user) == "Swish" and user.attributes.get_float("alpha", 1.0) == 1:
        return "silu", 0.0, [user]
    users = {op(user): user for user in value.consumers()}
    if (
        len(value.uses()) == 2
        and users.keys() == {"Sigmoid", "Mul"}
        and not value.is_graph_output()
        and users["Mul"].graph is value.graph
    ):
        pair = [users["Sigmoid"], users["Mul"]]
        return ("silu", 0.0, pair) if only_user(pair[0].outputs[0]) is pair[1] else None
    return None


def _residual(value: ir.Value, layouts: Layouts) -> tuple[ir.Value, ir.Node] | None:
    """Return the residual that is added to it, if that is ready and of the same shape."""
    user = only_user(value)
    if user is None or op(user) != "Add":
        return None
    other = user.inputs[user.inputs[0] is value]
    return (
        (other, user)
        if other and layouts.has(other) and layouts.dims[other] == layouts.dims[value]
        else None
    )


def fuse_convolution(
    x: Operands, emit: Emitter, layouts: Layouts, dtype: ir.DataType, can_run: CanRun
) -> list[ir.Node]:
    """Emit our convolution with its epilogue, and return the nodes that it replaces."""
    node, (image, *_) = x.node, inputs_of(x.node)
    weights, bias = constant(node.inputs[1]), constant(input_at(node, 2))
    expect(len(x.dims[0]) == 4, "it is not two-dimensional")
    expect(x.attribute("group", 1) == 1, "it is grouped or depthwise, and stays with TensorRT")
    expect(image.dtype == dtype, f"it is not in {dtype.numpy().name}")
    if weights is None or (bias is None and input_at(node, 2)):
        raise NoMatchError("its weights are not constant")
    operator = Conv(*window_of(x, list(weights.shape[2:])))
    extra, filters = -len(weights) % 8, weights.transpose(0, 2, 3, 1)
    unused = -filters.shape[3] % 8 if image in layouts.padded else 0
    padded = len(weights) + extra, *filters.shape[1:3], filters.shape[3] + unused
    expect(
        dtype == ir.DataType.FLOAT or can_run(operator, padded),
        "it needs CUTLASS here: pip install 'trtbuild[cutlass]'",
    )

    nodes, added = [node], list[ir.Value]()
    for place in ("before", "activation", "after"):
        end = nodes[-1].outputs[0]
        if place == "activation" and (found := _activation(end)):
            operator = replace(
                operator, activation=found[0], alpha=found[1] * (found[0] == "leaky_relu")
            )
            nodes += found[2]
        elif place != "activation" and not (added or extra) and (other := _residual(end, layouts)):
            operator, added = replace(operator, residual=place), [layouts.of(emit, other[0])]
            nodes.append(other[1])

    if dtype == ir.DataType.FLOAT16 and not layouts.has(image) and is_stem(operator, filters.shape):
        cast = image.producer()  # The kernel rounds FP32 pixels itself.
        is_cast = cast and op(cast) == "Cast" and inputs_of(cast)[0].dtype == ir.DataType.FLOAT
        given = inputs_of(cast)[0] if cast and is_cast else image
        operator = replace(operator, channels_first=True)
    else:
        given = layouts.padded.get(image) or layouts.of(emit, image)
    filters = np.ascontiguousarray(np.pad(filters, [(0, extra), (0, 0), (0, 0), (0, unused)]))
    bias = np.pad(np.zeros(len(weights), weights.dtype) if bias is None else bias, (0, extra))
    (result,) = emit.operator(operator, given, filters, bias, *added)
    layouts.changes += [result] if operator.channels_first else []
    end = nodes[-1].outputs[0]
    if extra:
        layouts.padded[end], result = result, emit.slice(result, 3, 0, len(weights))
    layouts.made[end] = result
    return nodes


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
