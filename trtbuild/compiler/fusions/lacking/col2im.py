"""Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked, like
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.scatter.col2im import Col2Im


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    columns, image, block = inputs_of(x.node)
    return checked(emit, like(x.node, Col2Im), columns, block, image, block)


MATCHER = Matcher("Col2Im", "scatter", _make)
