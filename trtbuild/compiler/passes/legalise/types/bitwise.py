"""Write the bitwise operators as arithmetic, and as look-ups of a byte at a time."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import carried, carrier, restored
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op
from trtbuild.shapes.feeds import Array

_FUNCTIONS = {
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
_INT32 = ir.DataType.INT32


def _not(place: Place, emit: Emitter) -> Results:
    dtype = place.dtype
    ones = np.array(-1).astype(dtype.numpy()).astype(carrier(dtype).numpy())
    return [restored(emit, emit("Sub", ones, carried(emit, place.x)), dtype)]


def _binary(place: Place, emit: Emitter) -> Results:
    dtype, wide = place.dtype, carrier(place.dtype)
    emit, pair = emit.typed(wide), [carried(emit, value) for value in inputs_of(place.node)]
    for x, mask in (pair, pair[::-1]) if op(place.node) == "BitwiseAnd" else ():
        if (count := _as_modulus(constant(mask))) is not None:
            return [restored(emit, emit("Mod", x, count), dtype)]
    table, digits = _table(emit, op(place.node)), []
    for _ in range(dtype.bitwidth // 8):
        a, b = (emit("Mod", x, 256) for x in pair)
        index = emit.cast(emit("Add", emit("Mul", a, 256), b), _INT32)
        digits.append(emit.cast(emit("Gather", table, index), wide))
        pair = [emit("Div", emit("Sub", x, low), 256) for x, low in zip(pair, (a, b), strict=True)]
    result = digits.pop()
    if dtype.is_signed() or dtype.bitwidth == wide.bitwidth:
        result = emit("Where", emit("Less", result, 128), result, emit("Sub", result, 256))
    for digit in reversed(digits):
        result = emit("Add", emit("Mul", result, 256), digit)
    return [restored(emit, result, dtype)]


def _as_modulus(mask: Array | None) -> Array | None:
    """Return one more than a mask, if it has only low bits and that fits its type."""
    if mask is None or (mask < 0).any() or (mask == np.iinfo(mask.dtype).max).any():
        return None
    return None if (mask & (mask + 1)).any() else np.asarray(mask + 1)


def _table(emit: Emitter, kind: str) -> ir.Value:
    """Return the operator's result for each pair of bytes. Its nodes share one copy."""
    byte, name = np.arange(256, dtype=np.int32), f"trtbuild/{kind}"
    table = _FUNCTIONS[kind].outer(byte, byte).ravel()
    known = emit.editor.graph.initializers.get(name)
    is_same = np.array_equal(np.asarray(constant(known)), table)
    return known if known and is_same else emit.editor.constant(table, name)


REWRITES = (
    Rewrite("BitwiseNot", _not, Place.is_lacking),
    Rewrite(" ".join(_FUNCTIONS), _binary, Place.is_lacking),
)
