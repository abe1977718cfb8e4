"""Compress, as a Gather of its condition's NonZero."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.nonzero.nonzero import NonZero
from trtbuild.shapes.symbolic import product


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    (data, condition), axis = inputs_of(x.node), x.axis()
    is_flat = x.attribute("axis") is None
    data, length = (
        (emit.reshape(data, -1), product(x.dims[0])) if is_flat else (data, x.dims[0][axis])
    )
    condition = condition if len(x.dims[1]) == 1 else emit.reshape(condition, -1)
    spare = length - product(x.dims[1])
    if not (isinstance(spare, int) and spare >= 0):  # What lies past the axis is ignored.
        expect(unit.model.opset_imports[""] >= 10, "its condition may be longer than its axis")
        condition = emit("Slice", condition, [0], emit("Gather", emit("Shape", data), [axis]))
    rows, _ = checked(emit, NonZero(), condition)
    return [emit("Gather", data, emit("Gather", rows, 0, axis=1), axis=axis)]


MATCHER = Matcher("Compress", "nonzero", _make)
