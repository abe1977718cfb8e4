"""NonZero, where NMS has not made a mask of it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.nonzero.nonzero import NonZero


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    (source,) = inputs_of(x.node)
    rows, _ = checked(emit, NonZero(), source if x.dims[0] else emit.reshape(source, 1))
    return [emit("Transpose", rows, perm=[1, 0])]


MATCHER = Matcher("NonZero", "nonzero", _make)
