"""Write out opset 18's GroupNormalization, whose scale and bias are for each group."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _over_groups(place: Place, emit: Emitter) -> Results:
    groups = emit.reshape(place.x, 0, place.attribute("num_groups"), -1)
    epsilon = place.attribute("epsilon", 1e-5)
    y = emit("InstanceNormalization", groups, *place.node.inputs[1:], epsilon=epsilon)
    return [emit("Reshape", y, emit("Shape", place.x))]


REWRITE = Rewrite("GroupNormalization", _over_groups, lambda place: place.opset < 21)
