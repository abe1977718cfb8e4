"""The output dims of the operators whose dims are arithmetic on those of their inputs.

A rule returns None, for everything or for one dim, where it cannot tell.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtbuild.model.structure import input_at, op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import broadcast, less, maximum, minimum, where
from trtbuild.shapes.symbolic import Size, apply, product

Dims = tuple[Size, ...]
Partial = Sequence[Size | None]

TO_THE_END = (2**31 - 1, 2**63 - 1)
"""As a Slice's end, ONNX Runtime takes these for the start when the step is negative."""
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "And", "Or", "Xor",
    "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where", "PRelu", "BitShift",
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Abs", "Neg", "Not", "Exp", "Log", "Sqrt", "Floor",
    "Ceil", "Round", "Sign", "Reciprocal", "Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Mish",
    "Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Softsign", "Tanh", "Erf", "Sin", "Cos",
    "Clip", "Cast", "Identity", "IsNaN", "IsInf",
}  # fmt: skip


@dataclass(frozen=True)
class Operands:
    node: ir.Node
    dims: Sequence[Dims]
    contents: Sequence[Array | None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def axis(self, default: int = 0) -> int:
        return int(self.attribute("axis", default)) % max(len(self.dims[0]), 1)

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """Return an input's elements, or the attribute that older opsets have, or None."""
        if input_at(self.node, index) is None:
            found = self.attribute(attribute, default)
            return [found] if isinstance(found, int) else found
        array = self.contents[index]
        return None if array is None else array.ravel().tolist()

    def axes(self, index: int, default: Sequence[int] | None = None) -> list[int] | None:
        found = self.numbers(index, "axes", default)
        if found is None or not all(isinstance(axis, int) for axis in found):
            return None
        return [axis % len(self.dims[0]) for axis in found]


def _broadcast(*shapes: Sequence[Size]) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(broadcast, column) for column in columns)[::-1]


def _replace(dims: Partial, axis: int, size: Size | None) -> Partial:
    return (*dims[:axis], size, *dims[axis + 1 :])


def _ceiling(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def _reshape(x: Operands) -> Partial | None:
    if (target := x.numbers(1)) is None:
        return None
    if not x.attribute("allowzero"):
        target = [x.dims[0][axis] if size == 0 else size for axis, size in enumerate(target)]
    rest = product(size for size in target if size != -1)
    if -1 in target and rest == 0:
        return None
    return [product(x.dims[0]) // rest if size == -1 else size for size in target]


def _flatten(x: Operands) -> Partial:
    axis = x.attribute("axis", 1)
    return product(x.dims[0][:axis]), product(x.dims[0][axis:])


def _squeeze(x: Operands) -> Partial | None:
    """Return a Squeeze's dims. With no axes and a dynamic dim, even the rank is unknown."""
    static = all(isinstance(size, int) for size in x.dims[0])
    ones = [axis for axis, size in enumerate(x.dims[0]) if size == 1]
    axes = x.axes(1, ones if static else None)
    return None if axes is None else [d for axis, d in enumerate(x.dims[0]) if axis not in axes]


def slices(x: Operands) -> list[tuple[int, Any, Any, Any]] | None:
    """Return each axis of a Slice with its start, end and step, or None for those unknown."""
    count = x.dims[1][0] if len(x.dims) > 1 else len(x.attribute("starts"))
    if not isinstance(count, int) or (axes := x.axes(3, range(count))) is None:
        return None
    parts = x.numbers(1, "starts"), x.numbers(2, "ends"), x.numbers(4, default=[1] * count)
    cuts = zip(axes, *(part or [None] * count for part in parts), strict=True)
    return [
        (axis, start, -(2**63) if end in TO_THE_END and _is_negative(step) else end, step)
        for axis, start, end, step in cuts
    ]


def _is_negative(step: object) -> bool:
    return isinstance(step, int) and step < 0


def as_slice(size: int, start: int, end: int, step: int) -> slice:
    """Return Python's slice for ONNX's, which steps back from before the start to element 0."""
    return slice(max(start, -size), end, step)


def _slice(x: Operands) -> Partial | None:
    if (cuts := slices(x)) is None:
        return None
    result: Partial = x.dims[0]
    for axis, start, end, step in cuts:
        size = x.dims[0][axis]
        length: Size | None = None
        if all(isinstance(number, int) for number in (size, start, end, step)):
            length = len(range(size)[as_slice(size, start, end, step)])  # type: ignore[arg-type]
        elif isinstance(step, int) and start is not None and end is not None:
            floor, top = (0, size) if step > 0 else (-1, size - 1)
            first, last = (
                where(less(at, 0), maximum(at + size, least), minimum(at, top))
                for at, least in ((start, minimum(top, 0) if step < 0 else 0), (end, floor))
            )
            span = last - first if step > 0 else first - last
            if (start, step) != (0, 1):
                span = maximum(span, 0)
            length = _ceiling(span, abs(step))
        result = _replace(result, axis, length)
    return result


def _split(x: Operands) -> list[Partial] | None:
    axis, parts = x.axis(), len(x.node.outputs)
    size = x.dims[0][axis]
    each = _ceiling(size, parts) if x.attribute("num_outputs") else size // parts
    sizes = x.numbers(1, "split", [each] * (parts - 1) + [size - each * (parts - 1)])
    return None if sizes is None else [_replace(x.dims[0], axis, part) for part in sizes]


def _pad(x: Operands) -> Partial | None:
    pads, axes = x.numbers(1, "pads"), x.axes(3, range(len(x.dims[0])))
    if pads is None or axes is None:
        return None
    result = list(x.dims[0])
    for index, axis in enumerate(axes):
        result[axis] += pads[index] + pads[index + len(axes)]
    return result


def _resize(x: Operands) -> Partial | None:
    if x.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if x.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    result = list(x.dims[0])
    axes = x.attribute("axes", range(len(result)))
    sizes = x.numbers(3, default=[])
    scales = x.numbers(min(len(x.dims) - 1, 2) or 1, "scales")
    if sizes is None or not (sizes or scales):
        return None
    for index, axis in enumerate(axes):
        if sizes:
            result[axis] = sizes[index]
        elif isinstance(scale := scales[index], float) and scale.is_integer():
            result[axis] *= int(scale)
        else:
            result[axis] = apply("integer", apply("fmul", apply("real", result[axis]), scale))
    return result


def _windowed(x: Operands) -> Partial | None:
    image, kind = x.dims[0], op(x.node)
    rank = len(image) - 2
    kernel = x.attribute("kernel_shape") or x.dims[1][2:]
    strides, dilations = (x.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads, same = x.attribute("pads") or [0] * 2 * rank, "SAME" in x.attribute("auto_pad", "")
    result = list(image[:2])
    if kind.startswith("Conv"):
        result[1] = x.dims[1][0] if kind == "Conv" else x.dims[1][1] * x.attribute("group", 1)
    if x.attribute("output_shape"):
        return [*result, *x.attribute("output_shape")[-rank:]]
    for axis, (size, stride) in enumerate(zip(image[2:], strides, strict=True)):
        window, padding = dilations[axis] * (kernel[axis] - 1) + 1, pads[axis] + pads[axis + rank]
        if kind == "ConvTranspose":
            extra = (x.attribute("output_padding") or [0] * rank)[axis]
            size = size * stride if same else (size - 1) * stride + window - padding + extra
        elif same:
            size = _ceiling(size, stride)
        elif x.attribute("ceil_mode"):  # A window that would start in the padding is left out.
            last = _ceiling(size + padding - window, stride)
            size = minimum(last, (size + pads[axis] - 1) // stride) + 1
        else:
            size = (size + padding - window) // stride + 1
        result.append(size)
    return result


def _range(x: Operands) -> Partial:
    match [x.numbers(index) for index in range(3)]:
        case [[start], [end], [int(step)]] if step:
            span = end - start if step > 0 else start - end
            return [_ceiling(span if (start, step) == (0, 1) else maximum(span, 0), abs(step))]
        case [[start], [end], [step]] if x.node.outputs[0].dtype == ir.DataType.FLOAT:
            steps = apply("ceil", apply("fdiv", apply("fsub", end, start), step))
            return [maximum(apply("integer", steps), 0)]
    return [None]


def _matmul(x: Operands) -> Partial:
    a, b = x.dims
    return (*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _stft(x: Operands) -> Partial | None:
    (batch, samples, *_), step = x.dims[0], x.numbers(1)
    length = x.dims[2] if input_at(x.node, 2) else x.numbers(3)
    if not step or not length:
        return None
    bins = length[0] // 2 + 1 if x.attribute("onesided", 1) else length[0]
    return batch, (samples - length[0]) // step[0] + 1, bins, 2


def _tile(x: Operands) -> Partial | None:
    repeats = x.numbers(1)
    return None if repeats is None else [d * n for d, n in zip(x.dims[0], repeats, strict=True)]


def _depth_and_space(x: Operands) -> Partial:
    (n, c, h, w), block = x.dims[0], x.attribute("blocksize")
    if op(x.node) == "DepthToSpace":
        return n, c // block**2, h * block, w * block
    return n, c * block**2, h // block, w // block


_RULES: dict[str, Callable[[Operands], Partial | None]] = {
    **dict.fromkeys(ELEMENTWISE, lambda x: _broadcast(*x.dims)),
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"), _windowed),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _depth_and_space),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Clip": lambda x: x.dims[0],
    "Concat": lambda x: _replace(x.dims[0], x.axis(), sum(dims[x.axis()] for dims in x.dims)),
    "ConstantOfShape": lambda x: x.numbers(0),
    "Expand": lambda x: None if x.contents[1] is None else _broadcast(x.dims[0], x.numbers(1)),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "NonMaxSuppression": lambda x: (None, 3),
    "NonZero": lambda x: (len(x.dims[0]), None) if x.dims[0] else None,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "STFT": _stft,
    "Tile": _tile,
    "TopK": lambda x: _replace(x.dims[0], x.axis(-1), (x.numbers(1, "k") or [None])[0]),
}


def output_dims(x: Operands) -> list[Partial] | None:
    if op(x.node) == "Split":
        return _split(x)
    dims = _RULES[op(x.node)](x) if op(x.node) in _RULES else None
    return None if dims is None else [dims] * len(x.node.outputs)


def data_limits(x: Operands, axis: int) -> tuple[Size, Size | None] | None:
    """Return what is proved of an output dim that depends on the data, or None for others."""
    match op(x.node):
        case "NonZero":
            return 0, product(x.dims[0])
        case "Compress" | "Unique":
            return 0, x.dims[0][x.axis()] if "axis" in x.node.attributes else product(x.dims[0])
        case "Slice" | "TopK" | "Split":
            return 0, x.dims[0][axis]
        case "NonMaxSuppression":
            batch, classes, boxes = x.dims[1]
            (limit,) = x.numbers(2, default=[0]) or [boxes]
            return 0, batch * classes * maximum(minimum(boxes, limit), 0)
        case "Range" | "ConstantOfShape":
            return 0, None
    return None
