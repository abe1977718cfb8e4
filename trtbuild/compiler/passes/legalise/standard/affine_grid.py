"""Write AffineGrid as sums of broadcast products. ONNX's own body for it branches on ranks."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _as_sums(place: Place, emit: Emitter) -> Results:
    theta, size = inputs_of(place.node)
    rank = (place.fixed(place.dims(size)[0]) or 0) - 2
    expect(rank in (2, 3), "its number of axes is not fixed")
    real = emit.typed(dtype := place.dtype if place.dtype.bitwidth >= 32 else ir.DataType.FLOAT)
    theta = emit.reshape(emit.cast(theta, dtype), -1, *[1] * rank, rank, rank + 1)
    grid = emit("Gather", theta, rank, axis=-1)
    for column in range(rank):  # The first is for the last axis.
        length = emit("Gather", size, -1 - column)
        steps, count = (emit.cast(v, dtype) for v in (emit("Range", 0, length, 1), length))
        if place.attribute("align_corners"):
            shares = real("Div", steps, real("Max", real("Sub", count, 1), 1))
        else:
            shares = real("Div", real("Add", steps, 0.5), count)
        at = emit.reshape(real("Sub", real("Mul", shares, 2), 1), -1, *[1] * (column + 1))
        grid = emit("Add", grid, emit("Mul", at, emit("Gather", theta, column, axis=-1)))
    return [emit.cast(grid, place.dtype)]


REWRITE = Rewrite("AffineGrid", _as_sums, Place.is_lacking)
