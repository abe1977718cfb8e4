"""Work out on the CPU a node that the back end lacks, if its inputs are settled."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import region
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _has_settled_inputs(place: Place) -> bool:
    given = (index for index, value in enumerate(place.node.inputs) if value)
    return place.is_lacking() and all(place.settled(index) is not None for index in given)


def _folded(place: Place, emit: Emitter) -> Results:
    given = {v: place.settled(n) for n, v in enumerate(place.node.inputs) if v}
    arrays = {v: a for v, a in given.items() if a is not None and not v.is_initializer()}
    run = region(place.unit.model, arrays, place.node.outputs[0])
    return [emit.value(run([*arrays.values()]))]


REWRITE = Rewrite(
    "BlackmanWindow HammingWindow HannWindow MelWeightMatrix DFT",
    _folded,
    lambda place: place.node.graph is place.unit.model.graph and _has_settled_inputs(place),
)
