"""The operators that ONNX Runtime had before ONNX did."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.contrib.parts import attributes, microsoft
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


@microsoft("GatherND GridSample Trilu")
def alias(place: Place, emit: Emitter) -> Results:
    given = attributes(place, "upper align_corners mode padding_mode")
    if place.opset >= 20 and "mode" in given:
        given["mode"] = given["mode"].removeprefix("bi")
    return [emit(place.node.op_type, *inputs_of(place.node), **given)]
