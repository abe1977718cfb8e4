"""MaxPool with its indices."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked, like
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.scatter.max_pool import MaxPool


def _has_indices(node: ir.Node, unit: Unit) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    return checked(emit, like(x.node, MaxPool), *inputs_of(x.node))


MATCHER = Matcher("MaxPool", "scatter", _make, _has_indices)
