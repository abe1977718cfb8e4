"""Cast to and from the carriers of small integers, so that only a model's ends have those types."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import (
    CARRIERS,
    UINT64,
    carried,
    carrier,
    is_from_a_carrier,
    is_small,
    restored,
    wrapped,
)
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op

_INT64 = ir.DataType.INT64


def _target(place: Place) -> ir.DataType:
    return ir.DataType(place.attribute("to"))


def _is_inside(place: Place) -> bool:
    """Return whether it has a small integer other than at an end that TensorRT reads as it is."""
    source, target, maker = place.x.dtype, _target(place), place.x.producer()
    if is_from_a_carrier(place.node) or not source or ir.DataType.STRING in (source, target):
        return False
    if target in CARRIERS:
        return not any(op(user).endswith("Linear") for user in place.node.outputs[0].consumers())
    if not is_small(place.x):
        return False
    if constant(place.x) is not None or is_from_a_carrier(maker):
        return True
    return source.bitwidth > 8 and target != carrier(source)


def _through_carriers(place: Place, emit: Emitter) -> Results:
    source, target = place.dtype, _target(place)
    if (array := constant(place.x)) is not None and source.is_integer():
        return [emit.value(array.astype(target.numpy()))]
    x = carried(emit, place.x)
    if target not in CARRIERS:
        is_real = source == UINT64 and target.is_floating_point()
        return [_real_of_uint64(emit, x, target) if is_real else emit.cast(x, target)]
    if source == ir.DataType.BOOL or (
        source.is_integer() and np.can_cast(source.numpy(), target.numpy())
    ):
        return [restored(emit, emit.cast(x, carrier(target)), target)]
    if target == UINT64 and source.is_floating_point():
        x = emit.cast(x, source := source if source.bitwidth > 32 else ir.DataType.FLOAT)
        real = emit.typed(source)
        x = real("Where", real("Less", x, 2.0**63), x, real("Sub", x, 2.0**64))
    if carrier(source) == _INT64 != carrier(target):  # A Cast to int32 may saturate.
        x = emit("Mod", x, 2**target.bitwidth)
    return [restored(emit, wrapped(emit, emit.cast(x, carrier(target)), target), target)]


def _real_of_uint64(emit: Emitter, x: ir.Value, target: ir.DataType) -> ir.Value:
    real = emit.typed(dtype := target if target.bitwidth > 32 else ir.DataType.FLOAT)
    excess = real("Where", emit("Less", x, 0), 2.0**64, 0)
    return emit.cast(emit("Add", emit.cast(x, dtype), excess), target)


def _same_bits(place: Place, emit: Emitter) -> Results:
    is_whole = place.dtype.is_integer() and _target(place).is_integer()
    expect(is_whole or place.dtype == _target(place), "it reads or makes the bits of a float")
    return [emit("Cast", place.x, to=int(_target(place)))]


REWRITES = (
    Rewrite("Cast", _through_carriers, _is_inside, opset=11),
    Rewrite("BitCast", _same_bits, Place.is_lacking),
)
