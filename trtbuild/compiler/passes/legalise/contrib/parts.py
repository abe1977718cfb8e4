"""What the rewrites of ONNX Runtime's operators share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, name_of
from trtbuild.shapes.feeds import Array

OPSET = 17
"""The first that has LayerNormalization."""
INSIDE = "/inside/"

Make = Callable[[Place, Emitter], Results]


def microsoft(names: str) -> Callable[[Make], Rewrite]:
    """Make a function the rewrite of those operators of `com.microsoft`."""
    operators = " ".join(f"com.microsoft.{name}" for name in names.split())
    return lambda make: Rewrite(operators, make, opset=OPSET)


def measured(place: Place, value: ir.Value, label: str) -> ir.Value:
    """Name an inner tensor that may be larger than the node's own, alike on every run.

    Collecting runs the rewritten graph, so FP16's rules find its magnitude by that name.
    """
    value.name = f"{name_of(place.node.outputs[0])}{INSIDE}{label}"
    return value


def float_type(place: Place, *indices: int) -> ir.DataType:
    """Return the type that those inputs, by default the first, have in common."""
    for value in map(place.input, indices or (0,)):
        if value and value.dtype:
            return value.dtype
    raise NoMatchError("its type is not known")


def number(value: Any, dtype: ir.DataType) -> Array:
    return np.asarray(value, dtype.numpy())


def size_of(place: Place, index: int, axis: int = -1) -> int:
    """Return the length of an input's axis, which must be fixed."""
    size = place.dims(place.input(index))[axis]
    if not isinstance(size, int):
        raise NoMatchError(f"axis {axis} of its input {index} is not fixed")
    return size


def plus(emit: Emitter, x: ir.Value, *terms: Any) -> ir.Value:
    """Emit the sum, less the terms that are None."""
    for term in terms:
        x = x if term is None else emit("Add", x, term)
    return x


def transposed(emit: Emitter, value: ir.Value, order: Sequence[int]) -> ir.Value:
    """Emit a Transpose, which is folded if it is of a weight."""
    if list(order) == sorted(order):
        return value
    if (array := constant(value)) is not None:
        return emit.value(np.ascontiguousarray(array.transpose(order)))
    return emit("Transpose", value, perm=list(order))


def channels_first(emit: Emitter, value: ir.Value, rank: int) -> ir.Value:
    return transposed(emit, value, [0, rank - 1, *range(1, rank - 1)])


def channels_last(emit: Emitter, value: ir.Value, rank: int) -> ir.Value:
    return transposed(emit, value, [0, *range(2, rank), 1])


def attributes(place: Place, names: str) -> dict[str, Any]:
    """Return those of the named attributes that the node has."""
    return {name: place.attribute(name) for name in names.split() if name in place.node.attributes}


def expect_known(place: Place, inputs: int, names: str) -> None:
    """Refuse the inputs and attributes that later releases add, unless they are switched off."""
    expect(not any(place.node.inputs[inputs:]), f"it has more than {inputs} inputs")
    for name, attribute in place.node.attributes.items():
        is_off = attribute.value in (0, "NONE")
        expect(is_off or name in names.split(), f"it has the attribute {name}")
