"""Look through an optional value that is known to be there, or known not to be."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op


def _element(place: Place) -> ir.Value | None:
    value = place.input(0)
    if value and (node := value.producer()) and op(node) == "Optional":
        return next(iter(node.inputs), None)
    is_plain = not value or isinstance(value.type, ir.TensorType | ir.SequenceType)
    expect(is_plain, "its value may or may not be there")
    return value


def _looked_through(place: Place, emit: Emitter) -> Results:
    element = _element(place)
    if op(place.node) == "OptionalHasElement":
        return [emit.value(np.array(element is not None))]
    expect(element, "its value is not there")
    return [element]


REWRITE = Rewrite("OptionalHasElement OptionalGetElement", _looked_through)
