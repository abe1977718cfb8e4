"""Write CastLike as a Cast, which the other passes read."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _cast(place: Place, emit: Emitter) -> Results:
    dtype = inputs_of(place.node)[1].dtype
    assert dtype is not None
    if place.x.dtype == dtype:
        return [place.x]
    attributes = {name: attribute.value for name, attribute in place.node.attributes.items()}
    return [emit("Cast", place.x, to=int(dtype), **attributes)]


REWRITE = Rewrite("CastLike", _cast, lambda place: inputs_of(place.node)[1].dtype)
