"""Write TensorScatter as a choice between the cache and its update, which overwrites no input."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _as_choice(place: Place, emit: Emitter) -> Results:
    cache, update, *starts = inputs_of(place.node)
    rank = place.rank()
    axis = place.attribute("axis", -2) % rank
    sources = emit.reshape(emit.positions(cache, axis), -1, *[1] * (rank - 1 - axis))
    if starts:
        sources = emit("Sub", sources, emit.reshape(starts[0], -1, *[1] * (rank - 1)))
    if place.attribute("mode") == "circular":
        sources = emit("Mod", sources, emit.length(cache, axis))
    is_new = emit("Less", sources, emit.length(update, axis))
    is_new = emit("And", is_new, emit("GreaterOrEqual", sources, 0))
    sources = emit("Expand", emit("Where", is_new, sources, 0), emit("Shape", cache))
    return [emit("Where", is_new, emit("GatherElements", update, sources, axis=axis), cache)]


REWRITE = Rewrite("TensorScatter", _as_choice)
