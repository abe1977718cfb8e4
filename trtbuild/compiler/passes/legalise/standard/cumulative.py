"""Write CumProd as a scan by doubling, and choose at run time between the axes of either scan."""

from __future__ import annotations

import math

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _along_each_axis(place: Place, emit: Emitter) -> Results:
    rank, axis = place.rank(), emit.cast(inputs_of(place.node)[1], ir.DataType.INT64)
    chosen = emit("Mod", emit.reshape(axis), rank)
    (result,) = place.again(emit, place.x, 0)
    for number in range(1, rank):
        (other,) = place.again(emit, place.x, number)
        result = emit("Where", emit("Equal", chosen, number), other, result)
    return [result]


def _by_doubling(place: Place, emit: Emitter) -> Results:
    rank, emit = place.rank(), emit.typed(place.dtype)
    axis = place.number(1, "axis") % rank
    longest = place.span(place.dims()[axis])[1]
    expect(math.isfinite(longest), "the length of its axis has no bound")

    def shifted(x: ir.Value, by: int) -> ir.Value:
        is_back, pads = place.attribute("reverse", 0), [0] * 2 * rank
        pads[axis + rank * is_back] = by
        return emit.slice(emit("Pad", x, pads, 1), axis, *((by,) if is_back else (0, -by)))

    x = shifted(place.x, 1) if place.attribute("exclusive") else place.x
    for step in range(max(int(longest) - 1, 0).bit_length()):
        x = emit("Mul", x, shifted(x, 2**step))
    return [x]


REWRITES = (
    Rewrite(
        "CumSum CumProd",
        _along_each_axis,
        lambda place: place.dtype != ir.DataType.DOUBLE and place.settled(1) is None,
    ),
    Rewrite("CumProd", _by_doubling, Place.is_lacking),
)
