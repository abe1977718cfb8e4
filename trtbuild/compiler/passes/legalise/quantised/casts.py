"""A Cast to float of integers that a rewrite made from floats."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.contrib.parts import Results
from trtbuild.compiler.passes.legalise.quantised.arithmetic import FLOAT, Arithmetic, has_levels
from trtbuild.compiler.passes.legalise.rewrite import Place, Rewrite
from trtbuild.model.emit import Emitter


def _skip(place: Place, emit: Emitter) -> Results:
    levels = emit.value(Arithmetic(place, emit).levels(place.x))
    to = place.attribute("to")
    return [levels if to == FLOAT else emit("Cast", levels, to=to)]


def _applies(place: Place) -> bool:
    result = place.node.outputs[0].dtype
    return bool(
        result and result.is_floating_point() and result.bitwidth > 8 and has_levels(place.x)
    )


cast = Rewrite("Cast", _skip, _applies)
