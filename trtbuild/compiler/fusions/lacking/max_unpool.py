"""MaxUnpool."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.scatter.max_unpool import MaxUnpool


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    values, indices, *given = inputs_of(x.node)
    if not given:
        window = np.array([1, 1, *x.attribute("kernel_shape")])
        strides = np.array([1, 1, *(x.attribute("strides") or [1] * (len(window) - 2))])
        pads = np.reshape(x.attribute("pads") or [0, 0] * (len(window) - 2), (2, -1)).sum(0)
        scaled = emit("Mul", emit("Shape", values), strides)
        given = [emit("Add", scaled, window - strides - [0, 0, *pads])]
    return checked(emit, MaxUnpool(), values, indices, *given)


MATCHER = Matcher("MaxUnpool", "scatter", _make)
