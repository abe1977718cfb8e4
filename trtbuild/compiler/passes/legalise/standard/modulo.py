"""Write the floored Mod of floats from the truncated one, which is all that TensorRT has."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _floored(place: Place, emit: Emitter) -> Results:
    dtype = place.dtype if place.dtype.bitwidth >= 32 else ir.DataType.FLOAT
    emit = emit.typed(dtype)
    x, y = (emit.cast(value, dtype) for value in inputs_of(place.node))
    is_whole = emit("And", emit("IsInf", y), emit("Not", emit("IsInf", x)))
    rest = emit("Where", is_whole, x, emit("Mod", x, y, fmod=1))
    is_across = emit("Where", emit("Less", y, 0), emit("Neg", rest), rest)
    rest = emit("Where", emit("Less", is_across, 0), emit("Add", rest, y), rest)
    return [emit.cast(rest, place.dtype)]


REWRITE = Rewrite(
    "Mod", _floored, lambda place: place.dtype.is_floating_point() and not place.attribute("fmod")
)
