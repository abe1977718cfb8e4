"""Reduce booleans as integers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _as_integers(place: Place, emit: Emitter) -> Results:
    (result,) = place.again(emit, emit.cast(place.x, ir.DataType.INT32), *place.node.inputs[1:])
    result.type = ir.TensorType(ir.DataType.INT32)
    return [emit("Greater", result, np.int32(0))]


REWRITE = Rewrite("ReduceMax ReduceMin", _as_integers, lambda p: p.dtype == ir.DataType.BOOL)
