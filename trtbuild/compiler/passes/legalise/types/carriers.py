"""Hold each small or unsigned integer in a carrier: an int32 or an int64 with the same number."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
UINT64 = ir.DataType.UINT64
CARRIERS = {
    **dict.fromkeys((ir.DataType.INT8, ir.DataType.UINT8), _INT32),
    **dict.fromkeys((ir.DataType.INT16, ir.DataType.UINT16), _INT32),
    **dict.fromkeys((ir.DataType.UINT32, UINT64), _INT64),
}
"""A uint64's carrier has the same bits, so it is negative from 2**63 on."""
_FITS = "trtbuild.fits"


def carrier(dtype: ir.DataType) -> ir.DataType:
    return CARRIERS.get(dtype, dtype)


def is_small(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in CARRIERS


def is_from_a_carrier(node: ir.Node | None) -> bool:
    """Return whether it is a Cast of `restored`'s. Those that only rewritten nodes read die."""
    return node is not None and op(node) == "Cast" and _FITS in node.meta


def carried(emit: Emitter, value: ir.Value) -> ir.Value:
    """Return a small integer in its carrier, and any other tensor as it is."""
    if not is_small(value) or value.dtype is None:
        return value
    if (array := constant(value)) is not None:
        return emit.value(array.astype(CARRIERS[value.dtype].numpy()))
    if (node := value.producer()) and is_from_a_carrier(node):
        return inputs_of(node)[0]
    return emit.cast(value, CARRIERS[value.dtype])


def restored(emit: Emitter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Return a carrier, whose numbers fit the type, as that type."""
    value.type = ir.TensorType(carrier(dtype))
    if dtype in CARRIERS and (node := (value := emit.cast(value, dtype)).producer()):
        node.meta[_FITS] = True
    return value


def wrapped(emit: Emitter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Emit a carrier's numbers as they wrap around in the type."""
    if dtype.bitwidth == carrier(dtype).bitwidth:
        return value
    emit, count = emit.typed(carrier(dtype)), 2**dtype.bitwidth
    low = emit("Mod", value, count)
    if not dtype.is_signed():
        return low
    return emit("Where", emit("Less", low, count // 2), low, emit("Sub", low, count))


def floor_divided(emit: Emitter, value: ir.Value, by: Any) -> ir.Value:
    """Emit a quotient that is rounded down, by a power of two. Div alone rounds towards zero."""
    return emit("Div", emit("Sub", value, emit("Mod", value, by)), by)
