"""A Cast to float of integers that a rewrite made from floats."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic, has_levels
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _skip(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    if place.dtype.bitwidth > 8:  # Sums, which only their scales bring into FP16's range.
        do.keep(place.node.outputs[0].consumers())
    return [do("Cast", do.levels(place.x), to=place.attribute("to"))]


def _applies(place: Place) -> bool:
    result = ir.DataType(place.attribute("to"))
    return result.is_floating_point() and result.bitwidth > 8 and has_levels(place.x)


cast = Rewrite("Cast", _skip, _applies)
