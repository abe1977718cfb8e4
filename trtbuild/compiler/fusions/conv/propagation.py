"""The nodes between convolutions, done with channels last so that the layout need not change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, Operands
from trtbuild.compiler.fusions.conv.layouts import TO_FIRST, TO_LAST, Layouts, window_of
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.conv.join import MOST_PARTS, JoinChannels
from trtbuild.plugins.conv.pool import Pool

_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (place, f"round_prefer_{way}")
        for place in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
}
"""The nearest-neighbour modes that, at a whole scale, repeat each pixel."""


def carry(x: Operands, emit: Emitter, layouts: Layouts) -> Sequence[ir.Value]:
    """Emit the node on NHWC and return its results, or raise NoMatchError to end the region."""
    kind, given = op(x.node), inputs_of(x.node)
    if kind in ELEMENTWISE:
        return _again(x, emit, [v and _broadcast(v, emit, layouts) for v in x.node.inputs])
    if kind == "Concat":
        return _concat(x, emit, layouts)
    expect(given[0] in layouts.made, "its input has its channels first")
    nhwc, rest = layouts.made[given[0]], list(x.node.inputs[1:])
    if kind in ("MaxPool", "AveragePool"):
        expect(nhwc.dtype == ir.DataType.FLOAT16 and len(x.node.outputs) == 1, "our kernel cannot")
        window = list(x.attribute("kernel_shape"))
        mean = "mean_with_padding" if x.attribute("count_include_pad") else "mean"
        strides, pads, dilations = window_of(x, window)
        return emit.operator(
            Pool(strides, pads, dilations, tuple(window), "max" if kind == "MaxPool" else mean),
            nhwc,
        )
    if kind in ("GlobalAveragePool", "GlobalMaxPool"):
        return [_over_the_image(emit, "ReduceMean" if "Average" in kind else "ReduceMax", nhwc)]
    if kind in ("ReduceMean", "ReduceMax") and sorted(x.axes(1, ()) or ()) == [2, 3]:
        expect(x.attribute("keepdims", 1), "its result is not an image")
        return [_over_the_image(emit, kind, nhwc)]
    if kind == "Split":
        return _again(x, emit, [nhwc, *rest], axis=TO_FIRST[x.axis()])
    if kind == "Slice" and len(rest) > 2 and (axes := x.axes(3)) is not None:
        moved = np.array(
            [TO_FIRST[axis] for axis in axes], given[1].dtype.numpy() if given[1].dtype else None
        )
        return _again(x, emit, [nhwc, *rest[:2], emit.value(moved), *rest[3:]])
    expect(kind == "Resize", "it needs its channels first")
    return _resize(x, emit, nhwc)


def _again(
    x: Operands, emit: Emitter, inputs: Sequence[ir.Value | None], **changes: Any
) -> Sequence[ir.Value]:
    attributes = {name: attribute.value for name, attribute in x.node.attributes.items()} | changes
    results = emit.many(x.node.op_type, len(x.node.outputs), *inputs, **attributes)
    for new, old in zip(results, x.node.outputs, strict=True):
        new.type = old.type
    return results


def _broadcast(value: ir.Value, emit: Emitter, layouts: Layouts) -> ir.Value:
    if layouts.has(value) or not layouts.dims[value]:
        return layouts.of(emit, value) if layouts.has(value) else value
    array, dims = constant(value), (1,) * (4 - len(layouts.dims[value])) + layouts.dims[value]
    if array is not None and len(dims) == 4:
        return emit.value(
            np.ascontiguousarray(array[(None,) * (4 - array.ndim)].transpose(TO_LAST))
        )
    expect(dims[2:] == (1, 1) and isinstance(dims[1], int), "another input has its channels first")
    return emit("Reshape", value, [-1, 1, 1, dims[1]])


def _over_the_image(emit: Emitter, kind: str, nhwc: ir.Value) -> ir.Value:
    is_input = emit.editor.graph.opset_imports[""] >= 18
    result = emit(kind, nhwc, [1, 2]) if is_input else emit(kind, nhwc, axes=[1, 2])
    result.type = nhwc.type
    return result


def _packs(x: Operands, index: int) -> bool:
    channels, value = x.dims[index][1], x.node.inputs[index]
    return (
        isinstance(channels, int)
        and channels % 8 == 0
        and bool(value and value.dtype == ir.DataType.FLOAT16)
    )


def _concat(x: Operands, emit: Emitter, layouts: Layouts) -> Sequence[ir.Value]:
    given = inputs_of(x.node)
    expect(2 * sum(map(layouts.has, given)) >= len(given), "most inputs have their channels first")
    parts = [layouts.of(emit, value) for value in given]
    if x.axis() != 1 or len(parts) > MOST_PARTS or not all(_packs(x, n) for n in range(len(parts))):
        return _again(x, emit, parts, axis=TO_FIRST[x.axis()])
    factors = [1] * len(parts)
    for index, maker in enumerate(part.producer() for part in parts):
        if (
            maker
            and isinstance(inner := operator_of(maker), JoinChannels)
            and not inner.factors[1:]
        ):
            parts[index], factors[index] = inputs_of(maker)[0], inner.factors[0]
    return emit.operator(JoinChannels(tuple(factors)), *parts)


def _resize(x: Operands, emit: Emitter, nhwc: ir.Value) -> Sequence[ir.Value]:
    mode, place = (
        x.attribute("mode", "nearest"),
        x.attribute("coordinate_transformation_mode", "half_pixel"),
    )
    is_plain = len(x.dims) > 2 and x.attribute("axes") is None and not x.attribute("antialias")
    expect(
        is_plain and mode != "cubic" and place != "tf_crop_and_resize",
        "it needs its channels first",
    )
    scales, sizes = x.numbers(2), input_at(x.node, 3)
    repeats = (
        mode == "nearest"
        and (place, x.attribute("nearest_mode", "round_prefer_floor")) in _REPEATING
    )
    factor = scales[-1] if scales and isinstance(scales[-1], float) else 0.5
    if repeats and _packs(x, 0) and factor.is_integer() and scales == [1, 1, factor, factor]:
        return emit.operator(JoinChannels((int(factor),)), nhwc)
    inputs = [nhwc, *x.node.inputs[1:]]
    which = 3 if sizes else 2
    known = constant(inputs[which])
    inputs[which] = (
        emit("Gather", inputs[which], TO_LAST) if known is None else emit.value(known[TO_LAST])
    )
    return _again(x, emit, inputs)
