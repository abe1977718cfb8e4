"""The nodes between convolutions, done with channels last so that the layout need not change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, RESHAPES, Operands
from trtbuild.compiler.fusions.conv.layouts import (
    RANKS,
    TO_LAST,
    Layouts,
    Lift,
    is_half,
    to_first,
    to_last,
    with_axes,
)
from trtbuild.compiler.passes.fold_affine import affine
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.conv.join import MOST_PARTS, JoinChannels
from trtbuild.plugins.conv.pool import Pool


def carry(x: Operands, emit: Emitter, layouts: Layouts) -> Sequence[ir.Value]:
    """Emit the node on NHWC and return its results, or raise NoMatchError to end the region."""
    kind, given = op(x.node), inputs_of(x.node)
    ranks = {len(layouts.dims.get(value, ())) for value in x.node.outputs}
    expect(len(ranks) == 1 and (rank := min(ranks)) in RANKS, "its result is not an image")
    if kind in ELEMENTWISE:
        return again(x, emit, [v and _broadcast(v, rank, emit, layouts) for v in x.node.inputs])
    if kind == "Concat":
        return _concat(x, emit, layouts)
    expect(len(x.dims[0]) in RANKS, "its input is not an image")
    expect(layouts.has(given[0]) or kind.endswith("Pool"), "its input has its channels first")
    nhwc, rest = layouts.of(emit, given[0]), list(x.node.inputs[1:])
    if kind in RESHAPES:
        return [_reshape(x, emit, layouts)]
    expect(len(x.dims[0]) == rank, "it needs its channels first")
    if kind in ("MaxPool", "AveragePool"):
        return [_pool(x, emit, nhwc)]
    if kind == "BatchNormalization":
        return [_batch_norm(x, emit, nhwc)]
    if kind == "Split":
        return again(x, emit, [nhwc, *rest], axis=to_first(rank)[x.axis()])
    if kind == "Slice" and len(rest) > 2 and (axes := x.axes(3)) is not None:
        moved = np.array(to_first(rank), given[1].dtype.numpy() if given[1].dtype else None)[axes]
        return again(x, emit, [nhwc, *rest[:2], emit.value(moved), *rest[3:]])
    if kind == "Pad" and rest and rest[0] and not input_at(x.node, 3):
        order = [*to_last(rank), *(rank + axis for axis in to_last(rank))]
        return again(x, emit, [nhwc, permuted(emit, rest[0], order), *rest[1:]])
    raise NoMatchError("it needs its channels first")


def again(
    x: Operands, emit: Emitter, inputs: Sequence[ir.Value | None], **changes: Any
) -> Sequence[ir.Value]:
    attributes = {name: attribute.value for name, attribute in x.node.attributes.items()} | changes
    results = emit.many(x.node.op_type, len(x.node.outputs), *inputs, **attributes)
    for new, old in zip(results, x.node.outputs, strict=True):
        new.type = old.type
    return results


def _broadcast(value: ir.Value, rank: int, emit: Emitter, layouts: Layouts) -> ir.Value:
    own = layouts.dims[value]
    if not own or (layouts.has(value) and len(own) == rank):
        return layouts.of(emit, value) if own else value
    array, dims = constant(value), (1,) * (rank - len(own)) + own
    if array is not None:
        array = array.reshape((1,) * (rank - array.ndim) + array.shape).transpose(to_last(rank))
        is_vector = array.size == array.shape[-1]
        return emit.value(np.ascontiguousarray(array.ravel() if is_vector else array))
    is_flat = set(dims[2:]) == {1} and isinstance(dims[1], int)
    expect(is_flat, "another input has its channels first")
    return emit("Reshape", value, [-1, *dims[2:], dims[1]])


def permuted(emit: Emitter, vector: ir.Value, order: list[int]) -> ir.Value:
    known = constant(vector)
    return emit("Gather", vector, order) if known is None else emit.value(known[order])


def _reshape(x: Operands, emit: Emitter, layouts: Layouts) -> ir.Value:
    """Emit a view that keeps the batch and the channels, and only regroups the pixels."""
    old, new = x.dims[0], layouts.dims[x.node.outputs[0]]
    nhwc, channels = layouts.of(emit, inputs_of(x.node)[0]), old[1]
    if old[:2] != new[:2] or not isinstance(channels, int):
        raise NoMatchError("it mixes the channels with other axes")
    if len(old) != len(new):
        longer, shorter = (old, new) if len(old) > len(new) else (new, old)
        for axis in (2, 3):
            if longer[axis] == 1 and (*longer[:axis], *longer[axis + 1 :]) == shorter:
                return with_axes(emit, "Squeeze" if longer is old else "Unsqueeze", nhwc, axis - 1)
    # In the shape of a Reshape, 0 and -1 would mean something else for an empty tensor.
    expect(all(layouts.bounds(size)[0] > 0 for size in new), "it may be empty")
    if len(new) == 3:
        return emit.reshape(nhwc, 0, -1, channels)
    target = x.numbers(1) if op(x.node) == "Reshape" else None
    expect(target and 0 not in target[1:], "its shape is not known")
    return emit("Reshape", nhwc, permuted(emit, inputs_of(x.node)[1], TO_LAST))


def _pool(x: Operands, emit: Emitter, nhwc: ir.Value) -> ir.Value:
    expect(is_half(nhwc) and len(x.node.outputs) == 1, "our kernel cannot")
    window, lift = x.attribute("kernel_shape"), Lift(len(x.dims[0]))
    mean = "mean_with_padding" if x.attribute("count_include_pad") else "mean"
    mode = "max" if op(x.node) == "MaxPool" else mean
    pool = Pool(*lift.window(x, window), lift.sizes(window), mode)
    return lift.back(emit, *emit.operator(pool, lift.image(emit, nhwc)))


def _batch_norm(x: Operands, emit: Emitter, nhwc: ir.Value) -> ir.Value:
    """Emit one that follows no convolution as a scale and a shift, in FP32."""
    channels, image = x.dims[0][1], inputs_of(x.node)[0]
    found = affine(x.node, image, channels) if isinstance(channels, int) else None
    if found is None or nhwc.dtype is None or nhwc.dtype.itemsize > 4:
        raise NoMatchError("its weights are not constant")
    scale, shift = (array.astype(np.float32) for array in found)
    scaled = emit("Mul", emit.cast(nhwc, ir.DataType.FLOAT), scale)
    return emit.cast(emit("Add", scaled, shift), nhwc.dtype)


def is_packed(x: Operands, index: int) -> bool:
    """Return whether that input is an image of 16-bit floats, with channels in multiples of 8."""
    dims, value = x.dims[index], x.node.inputs[index]
    is_image = len(dims) == 4 and value is not None and is_half(value)
    return is_image and isinstance(dims[1], int) and dims[1] % 8 == 0


def _concat(x: Operands, emit: Emitter, layouts: Layouts) -> Sequence[ir.Value]:
    given = inputs_of(x.node)
    expect(2 * sum(map(layouts.has, given)) >= len(given), "most inputs have their channels first")
    parts = [layouts.of(emit, value) for value in given]
    if (
        x.axis() != 1
        or len(parts) > MOST_PARTS
        or not all(is_packed(x, n) for n in range(len(parts)))
    ):
        return again(x, emit, parts, axis=to_first(len(x.dims[0]))[x.axis()])
    factors = [1] * len(parts)
    for index, maker in enumerate(part.producer() for part in parts):
        if (
            maker
            and isinstance(inner := operator_of(maker), JoinChannels)
            and not inner.factors[1:]
        ):
            parts[index], factors[index] = inputs_of(maker)[0], inner.factors[0]
    return emit.operator(JoinChannels(tuple(factors)), *parts)
