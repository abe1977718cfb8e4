"""Write BitShift as a product with, or a quotient by, a power of two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import (
    UINT64,
    carried,
    carrier,
    floor_divided,
    restored,
    wrapped,
)
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant


def _as_arithmetic(place: Place, emit: Emitter) -> Results:
    dtype, bits, wide = place.dtype, place.dtype.bitwidth, carrier(place.dtype)
    emit = emit.typed(wide)
    x, amount = (carried(emit, value) for value in inputs_of(place.node))
    known = constant(amount)
    # A negative amount, like one that is too large, shifts every bit out.
    amount = emit("Where", emit("Less", amount, 0), bits, emit("Min", amount, bits))

    def power(exponent: Callable[[int], int]) -> Any:
        powers = [2 ** exponent(n) % 2**64 for n in range(bits + 1)]
        table = np.array(powers, np.uint64).astype(wide.numpy())
        if known is None:
            return emit("Gather", table, amount)
        return np.asarray(table[np.where(known < 0, bits, np.minimum(known, bits))])

    if place.attribute("direction") == "LEFT":
        return [restored(emit, wrapped(emit, emit("Mul", x, power(lambda n: n)), dtype), dtype)]
    if bits < wide.bitwidth:
        return [restored(emit, floor_divided(emit, x, power(lambda n: n)), dtype)]
    y = floor_divided(emit, x, power(lambda n: n // 2))  # In two steps, so that each power fits.
    y = floor_divided(emit, y, power(lambda n: n - n // 2))
    if dtype == UINT64:  # Its top bit is no sign.
        y = emit("Where", emit("Less", x, 0), emit("Add", y, power(lambda n: bits - n)), y)
    return [restored(emit, y, dtype)]


REWRITE = Rewrite("BitShift", _as_arithmetic, Place.is_lacking, opset=12)
