"""Deformable convolution, as ONNX and OpenMMLab spell it: our columns, and TensorRT's product."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked, like
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, input_at, stand_for
from trtbuild.plugins.deform.columns import DeformColumns
from trtbuild.plugins.deform.mmcv import MmcvDeformConv


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    node, bias = x.node, input_at(x.node, 3)
    if isinstance(foreign := operator_of(node), MmcvDeformConv):
        sampled, weights, biases = foreign.parts(inputs_of(node))
        filters, bias = x.dims[foreign.weights_at], next(iter(biases), None)
        operator = foreign.columns(filters)
    else:
        image, weights, offsets = inputs_of(node)[:3]
        sampled, filters = [image, offsets, *filter(None, [input_at(node, 4)])], x.dims[1]
        window = x.attribute("kernel_shape") or filters[2:]
        expect(len(window) == 2, "our kernel takes only images with two axes")
        expect(all(isinstance(size, int) for size in window), "its filters' size is not fixed")
        operator = like(node, DeformColumns, kernel_shape=window)
    count = filters[0]
    expect(isinstance(count, int), "the number of its filters is not fixed")
    assert isinstance(count, int)
    (columns,) = checked(emit, operator, *sampled)
    stand_for(columns, sampled[:1])
    emit = emit.standing_for(node.outputs)
    y = emit(
        "MatMul", _shaped(emit, weights, 1, operator.group, count // operator.group, -1), columns
    )
    size = emit("Gather", emit("Shape", sampled[1]), [2, 3])
    y = emit("Reshape", y, emit("Concat", [0, count], size, axis=0))
    return [y if bias is None else emit("Add", y, _shaped(emit, bias, -1, 1, 1))]


def _shaped(emit: Emitter, value: ir.Value, *shape: int) -> ir.Value:
    array = constant(value)
    return emit.reshape(value, *shape) if array is None else emit.value(array.reshape(shape))


MATCHER = Matcher("DeformConv MMCVDeformConv2d MMCVModulatedDeformConv2d", "deform", _make)
