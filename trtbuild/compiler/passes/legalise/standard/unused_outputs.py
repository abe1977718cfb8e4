"""Drop the optional outputs that nothing reads, which TensorRT refuses even so."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _has_only_unused(place: Place) -> bool:
    optional = range(1, len(place.node.outputs))
    return bool(optional) and not any(map(place.uses, optional))


def _first_alone(place: Place, emit: Emitter) -> Results:
    place.node.resize_outputs(1)
    return place.node.outputs


REWRITE = Rewrite("LayerNormalization MaxPool", _first_alone, _has_only_unused)
