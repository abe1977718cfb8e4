"""QuantizeLinear and DequantizeLinear, in any type and with any grain of scales."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.quantised.arithmetic import (
    FLOAT,
    Arithmetic,
    Operand,
    type_of,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at


def level_type(node: ir.Node) -> ir.DataType | None:
    """Return the type that the node quantises to, or dequantises from."""
    if zero := input_at(node, 2):
        return zero.dtype
    if node.op_type == "QuantizeLinear":
        return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
    return node.inputs[0].dtype if node.inputs[0] else None


def _spread(do: Arithmetic, index: int) -> Operand | None:
    """Return the scale or the zero point, so that it broadcasts against the input."""
    place, given = do.place, do.place.input(index)
    if given is None or place.dims(given) in ((), (1,)):
        return do.read(index)
    dims, emit = place.dims(), do.emit
    axis = place.attribute("axis", 1) % len(dims)
    if not (block := place.attribute("block_size")):
        return do.read(index, len(dims) - 1 - axis)
    blocks, length = do.levels(given), dims[axis]
    if isinstance(blocks, ir.Value) or not isinstance(length, int):
        return do("Gather", blocks, emit("Div", emit.positions(place.x, axis), block), axis=axis)
    return np.asarray(blocks.take(np.arange(length) // block, axis))


def _quantise(place: Place, emit: Emitter) -> Results:
    do, dtype = Arithmetic(place, emit), type_of(None, level_type(place.node))
    steps = do.fold("Div", do.levels(place.x), _spread(do, 1))
    if dtype.is_integer():
        return [do.rounded(steps, _spread(do, 2), dtype)]
    expect(place.attribute("saturate", 1), "it does not saturate")
    return [do.stored(_nearest_float(do, do.fold("Add", steps, _spread(do, 2)), dtype), dtype)]


def _nearest_float(do: Arithmetic, x: Operand, dtype: ir.DataType) -> ir.Value:
    """Emit the nearest number of a small float type.

    The logarithm may err only beside a power of two, to which both of its spacings round.
    """
    low, high = np.float32(dtype.tiny), np.float32(dtype.max)
    spacings = np.exp2(np.arange(np.log2(low), np.log2(high)) - dtype.mantissa_bitwidth, dtype="f")
    x = do("Clip", x, -high, high)
    normal = do("Div", do("Max", do("Abs", x), low), low)
    binade = do(
        "Cast", do("Mul", do("Log", normal), np.float32(1 / np.log(2))), to=int(ir.DataType.INT64)
    )
    spacing = do("Gather", spacings, do("Min", do("Max", binade, 0), len(spacings) - 1))
    return do("Mul", do("Round", do("Div", x, spacing)), spacing)


def _dequantise(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    dtype = ir.DataType(place.attribute("output_dtype") or type_of(place.input(1)))
    y = do.fold("Mul", do.fold("Sub", do.levels(place.x), _spread(do, 2)), _spread(do, 1))
    if not isinstance(y, ir.Value):
        return [emit.value(y.astype(dtype.numpy()))]
    return [y if dtype == FLOAT else emit.cast(y, dtype)]


def _is_bias(place: Place) -> bool:
    return place.x.dtype == ir.DataType.INT32 and constant(place.x) is not None


quantise = Rewrite("QuantizeLinear com.microsoft.QuantizeLinear", _quantise, opset=11)
dequantise = Rewrite("DequantizeLinear com.microsoft.DequantizeLinear", _dequantise, opset=11)
bias = Rewrite("DequantizeLinear", _dequantise, _is_bias)
