"""Write out a BatchNormalization that was exported in training mode."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _from_the_batch(place: Place, emit: Emitter) -> Results:
    dtype = place.dtype if place.dtype.bitwidth >= 32 else ir.DataType.FLOAT
    emit, rank, given = emit.typed(dtype), place.rank(), inputs_of(place.node)
    x, scale, bias, *running = (emit.cast(value, dtype) for value in given)
    axes, momentum = [0, *range(2, rank)], place.attribute("momentum", 0.9)
    mean = place.reduce(emit, "ReduceMean", x, axes, 1)
    centred = emit("Sub", x, mean)
    variance = place.reduce(emit, "ReduceMean", emit("Mul", centred, centred), axes, 1)
    y = emit("Div", centred, emit("Sqrt", emit("Add", variance, place.attribute("epsilon", 1e-5))))
    scale, bias = (emit.reshape(value, -1, *[1] * (rank - 2)) for value in (scale, bias))
    results = [emit.cast(emit("Add", emit("Mul", y, scale), bias), place.dtype)]
    for old, new in zip(running, (mean, variance), strict=True):
        mixed = emit("Mul", old, momentum), emit("Mul", emit.reshape(new, -1), 1 - momentum)
        results.append(emit.cast(emit("Add", *mixed), given[3].dtype or dtype))
    return results


REWRITE = Rewrite(
    "BatchNormalization", _from_the_batch, lambda place: place.attribute("training_mode")
)
