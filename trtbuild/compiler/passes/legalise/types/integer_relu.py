"""Write a Relu of integers, which TensorRT refuses, as a Max."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _as_max(place: Place, emit: Emitter) -> Results:
    return [emit.typed(place.dtype)("Max", place.x, 0)]


REWRITE = Rewrite("Relu", _as_max, lambda place: place.dtype.is_integer())
