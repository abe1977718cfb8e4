"""Pool and resize bytes as floats, which hold them exactly."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import is_small
from trtbuild.compiler.passes.legalise.types.small_integers import is_quantised
from trtbuild.model.emit import Emitter


def _as_floats(place: Place, emit: Emitter) -> Results:
    if place.attribute("mode", "nearest") != "nearest":
        expect(not place.unit.is_bundle, "an interpolated byte could differ by 1")
        expect(place.attribute("mode") == "linear", "it may overshoot")
        expect(not place.attribute("antialias"), "ONNX Runtime antialiases bytes in fixed point")
        place.unit.report.inexact["a linear Resize of bytes may differ by 1"] = None
    (y,) = place.again(emit, emit.cast(place.x, ir.DataType.FLOAT), *place.node.inputs[1:])
    y.type = ir.TensorType(ir.DataType.FLOAT)
    return [emit.cast(y, place.dtype)]


def _is_on_bytes(place: Place) -> bool:
    is_bytes = is_small(place.x) and place.dtype.bitwidth == 8
    return is_bytes and len(place.node.outputs) == 1 and not is_quantised(place)


REWRITE = Rewrite("MaxPool Resize", _as_floats, _is_on_bytes)
