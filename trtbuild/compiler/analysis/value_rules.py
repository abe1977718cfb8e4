"""The contents of small tensors that are computed from shapes, as arrays of symbolic numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import RESHAPES, Dims, Operands, as_slice, slices
from trtbuild.model.dependence import MAX_SHAPE_TENSOR, SIZE_TYPES
from trtbuild.model.structure import input_at, op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import equal, less, maximum, minimum, where
from trtbuild.shapes.ranges import Shape
from trtbuild.shapes.symbolic import Expr, Number, Size, apply, product


def _truncating(a: Size, b: Size) -> Size:
    return where(equal(less(a, 0), less(b, 0)), a // b, -(-a // b)) if b != 0 else 0


_INTEGER: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _truncating,
    "Mod": lambda a, b: a - a // b * b if b != 0 else 0,
    "Min": lambda *sizes: functools.reduce(minimum, sizes),
    "Max": lambda *sizes: functools.reduce(maximum, sizes),
    "Equal": equal,
    "Less": less,
    "Greater": lambda a, b: less(b, a),
    "LessOrEqual": lambda a, b: 1 - less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - less(a, b),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": maximum,
}


def _float(name: str) -> Callable[..., Any]:
    return lambda *numbers: functools.reduce(functools.partial(apply, name), numbers)


_FLOAT: dict[str, Callable[..., Any]] = {
    **{name: _float(f"f{name.lower()}") for name in ("Add", "Sub", "Mul", "Div", "Min", "Max")},
    **{name: functools.partial(apply, name.lower()) for name in ("Floor", "Ceil", "Round")},
    "Neg": lambda a: apply("fsub", 0.0, a),
    "Reciprocal": lambda a: apply("fdiv", 1.0, a),
}
_REDUCTIONS = {"ReduceMin": "Min", "ReduceMax": "Max", "ReduceProd": "Mul", "ReduceSum": "Add"}
TYPES = {ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL}


def boxed(given: Any) -> Array:
    """Return an array with Python's own numbers as its elements."""
    array: Array = np.asarray(given)
    return array.astype(np.int64 if array.dtype == bool else array.dtype).astype(object)


def _cast(number: Number, source: ir.DataType | None, target: ir.DataType | None) -> Any:
    if source == target:
        return number
    if target == ir.DataType.FLOAT:
        return apply("real", number)
    if isinstance(number, float) or source == ir.DataType.FLOAT:
        is_whole = isinstance(number, Expr) and number.op == "real"
        # Dims are far below 2**24, where FP32 stops holding every integer.
        return number.args[0] if is_whole and isinstance(number, Expr) else apply("integer", number)
    return 1 - equal(number, 0) if target == ir.DataType.BOOL else number


def output_contents(x: Operands, shape: Shape) -> Array | None:
    """Return the contents of a node's only output, which has that shape."""
    kind = op(x.node)
    source = input_at(x.node, 1 if kind == "Where" else 0)
    dtype, target = source.dtype if source else None, x.node.outputs[0].dtype
    if kind == "Shape":
        return boxed(x.dims[0][x.attribute("start", 0) : x.attribute("end")])
    if kind == "Size":
        return boxed(product(x.dims[0]))
    given = [array for value, array in zip(x.node.inputs, x.contents, strict=True) if value]
    if dtype not in TYPES or target not in TYPES or any(array is None for array in given):
        return None
    if kind == "Cast" and given[0] is not None and given[0].dtype != object:
        return None  # The reference knows what becomes of a constant that does not fit.
    arrays = [boxed(array) for array in given]
    table = _FLOAT if dtype == ir.DataType.FLOAT else _INTEGER
    result: Any = None
    if kind in RESHAPES:
        result = arrays[0]
    elif kind == "Expand":
        result = np.broadcast_to(arrays[0], shape)
    elif kind == "Concat":
        result = np.concatenate(arrays, x.axis())
    elif kind == "Transpose":
        result = arrays[0].transpose(x.attribute("perm"))
    elif kind == "Gather" and all(isinstance(index, int) for index in arrays[1].flat):
        result = arrays[0].take(arrays[1].astype(int), x.axis())
    elif kind == "Slice" and all(
        isinstance(n, int) for cut in slices(x) or [(0, None, 0, 0)] for n in cut
    ):
        cuts = {axis: as_slice(arrays[0].shape[axis], *rest) for axis, *rest in slices(x) or ()}
        result = arrays[0][tuple(cuts.get(axis, slice(None)) for axis in range(len(shape)))]
    elif kind == "Where" and dtype != ir.DataType.FLOAT:
        result = np.frompyfunc(where, 3, 1)(*arrays)
    elif kind == "Cast" and (dtype, target) != (ir.DataType.FLOAT, ir.DataType.BOOL):
        result = np.frompyfunc(lambda number: _cast(number, dtype, target), 1, 1)(arrays[0])
    elif kind in _REDUCTIONS and arrays[0].ndim <= 1 and arrays[0].size and np.prod(shape) == 1:
        result = functools.reduce(table[_REDUCTIONS[kind]], arrays[0].flat)
    elif kind in table and not x.attribute("fmod"):
        result = np.frompyfunc(table[kind], len(arrays), 1)(*arrays)
    return None if result is None else np.asarray(result, object).reshape(shape)


def small_contents(
    x: Operands, shape: Shape | None, simplified: Callable[[Any], Any] = lambda size: size
) -> Array | None:
    """Return a node's only result, if it is small enough for a shape tensor and a rule gives it."""
    (value, *others) = x.node.outputs
    if others or shape is None or math.prod(shape) > MAX_SHAPE_TENSOR or value.dtype not in TYPES:
        return None
    if value.dtype is None or (array := output_contents(x, shape)) is None:
        return None
    array = np.array([*map(simplified, array.flat)], object).reshape(array.shape)
    try:
        is_constant = not any(isinstance(element, Expr) for element in array.flat)
        return array.astype(value.dtype.numpy()) if is_constant else array
    except OverflowError:  # Then the reference wraps it round.
        return None


def value_limits(
    value: ir.Value | None, dims: Mapping[ir.Value, Dims], contents: Mapping[ir.Value, Array]
) -> tuple[Size | None, Size | None]:
    """Return what is proved of the least and the greatest element of an integer tensor."""
    if value is None or (node := value.producer()) is None or value in contents:
        array = contents.get(value) if value else None
        is_whole = value is not None and value.dtype in SIZE_TYPES
        return (
            (array.item(),) * 2
            if is_whole and array is not None and array.size == 1
            else (None, None)
        )
    kind, source = op(node), input_at(node, 0)
    if kind in ("Min", "Max"):
        lows, highs = zip(*(value_limits(v, dims, contents) for v in node.inputs), strict=True)
        pick = minimum if kind == "Min" else maximum

        def over(ends: Sequence[Size | None], needs_all: bool) -> Size | None:
            known = [end for end in ends if end is not None]
            return (
                None if not known or (needs_all and None in ends) else functools.reduce(pick, known)
            )

        return over(lows, kind == "Min"), over(highs, kind == "Max")
    if kind == "Cast" and source and source.dtype == ir.DataType.BOOL:
        return 0, 1
    if kind in RESHAPES or kind in ("ReduceMin", "ReduceMax", "Gather", "Slice"):
        return value_limits(source, dims, contents)
    if (
        kind == "ReduceSum"
        and source
        and source in dims
        and value_limits(source, dims, contents) == (0, 1)
    ):
        return 0, product(dims[source])
    return None, None
