"""Write as strided slices the pooling that TensorRT refuses: dilated, with indices, or of p > 2."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op


@dataclass(frozen=True)
class _Axis:
    number: int
    taps: int
    dilation: int
    stride: int
    before: int
    after: int
    overhang: int
    """What rounding the size up adds to the padding. A mean never counts it."""

    def slices(self, emit: Emitter, x: ir.Value) -> Iterator[ir.Value]:
        """Yield each tap's elements of the padded tensor."""
        for tap in range(self.taps):
            end = (tap + 1 - self.taps) * self.dilation or 2**62
            yield emit("Slice", x, [tap * self.dilation], [end], [self.number], [self.stride])


def _is_refused(place: Place) -> bool:
    is_dilated = max(place.attribute("dilations", [1])) > 1
    is_wide = len(place.attribute("kernel_shape")) > 3
    return is_dilated or is_wide or len(place.node.outputs) > 1 or place.attribute("p", 2) > 2


def _axes(place: Place) -> Iterator[_Axis]:
    kernel, mode = place.attribute("kernel_shape"), place.attribute("auto_pad", "")
    ones, pads = [1] * len(kernel), place.attribute("pads", [0, 0] * len(kernel))
    steps = zip(*(place.attribute(name, ones) for name in ("dilations", "strides")), strict=True)
    for index, (taps, (dilation, stride)) in enumerate(zip(kernel, steps, strict=True)):
        reach, (before, after) = (taps - 1) * dilation + 1, pads[index :: len(kernel)]
        overhang = min(after + stride, reach) - 1 - after if place.attribute("ceil_mode") else 0
        if "SAME" in mode:
            size = 1 if stride == 1 else place.fixed(place.dims()[index + 2])
            expect(size and dilation == 1, "its padding is not fixed")
            total, overhang = max(reach - 1 - ((size or 1) - 1) % stride, 0), 0
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        expect(overhang >= 0, "its padding is as wide as its window")
        yield _Axis(index + 2, taps, dilation, stride, before, after, overhang)


def _padded(
    emit: Emitter, x: ir.Value, axes: Sequence[_Axis], fill: float, beyond: float
) -> ir.Value:
    own = [0, 0, *(axis.before for axis in axes), 0, 0, *(axis.after for axis in axes)]
    extra = [0] * (len(axes) + 4) + [axis.overhang for axis in axes]
    for pads, number in ((own, fill), (extra, beyond)):
        x = emit("Pad", x, pads, number) if any(pads) else x
    return x


def _pooled(emit: Emitter, kind: str, x: ir.Value, axes: Sequence[_Axis]) -> ir.Value:
    for axis in axes:
        x = functools.reduce(functools.partial(emit, kind), axis.slices(emit, x))
    return x


def _as_slices(place: Place, emit: Emitter) -> Results:
    axes = list(_axes(place))
    dtype = place.dtype if place.dtype.bitwidth >= 32 else ir.DataType.FLOAT
    emit = emit.typed(dtype)
    x, kind = emit.cast(place.x, dtype), op(place.node)
    if kind == "MaxPool":
        x = _padded(emit, x, axes, -math.inf, -math.inf)
        if len(place.node.outputs) > 1:
            y, indices = _with_indices(place, emit, x, axes)
            return [emit.cast(y, place.dtype), indices]
        y = _pooled(emit, "Max", x, axes)
    elif kind == "LpPool":
        p = place.attribute("p", 2)
        powers = _padded(emit, emit("Pow", emit("Abs", x), p), axes, 0, 0)
        y = emit("Pow", _pooled(emit, "Add", powers, axes), 1 / p)
    else:
        ones = emit("Expand", 1, emit("Concat", [1, 1], emit.slice(emit("Shape", x), 0, 2), axis=0))
        counted = _padded(emit, ones, axes, place.attribute("count_include_pad", 0), 0)
        sums = (_pooled(emit, "Add", v, axes) for v in (_padded(emit, x, axes, 0, 0), counted))
        y = emit("Div", *sums)
    return [emit.cast(y, place.dtype)]


def _with_indices(
    place: Place, emit: Emitter, x: ir.Value, axes: Sequence[_Axis]
) -> tuple[ir.Value, ir.Value]:
    """Emit the maxima and their flat indices. Going from the last axis back finds the first."""
    emit, order = emit.typed(ir.DataType.INT64), list(range(len(axes) + 2))
    order[2:] = order[:1:-1] if place.attribute("storage_order") else order[2:]
    shape = emit("Gather", emit("Shape", place.x), order)
    flat = emit("Reshape", emit("Range", 0, emit("Size", place.x), 1), shape)
    at = _padded(emit, emit("Transpose", flat, perm=order), axes, -1, -1)
    for axis in reversed(axes):
        (x, at), *others = zip(axis.slices(emit, x), axis.slices(emit, at), strict=True)
        for other, its_place in others:
            wins = emit("Greater", other, x)
            x, at = emit("Where", wins, other, x), emit("Where", wins, its_place, at)
    return x, at


def _has_no_kernel(place: Place) -> bool:
    is_ours = place.uses(1) and place.unit.policy.choose("scatter", faster=True)[0]
    return _is_refused(place) and not is_ours


REWRITE = Rewrite("MaxPool AveragePool LpPool", _as_slices, _has_no_kernel, opset=12)
"""It leaves those with indices to our kernel, if that would be chosen."""
REMAINING = Rewrite("MaxPool", _as_slices, _is_refused, opset=12)
