"""ScatterElements and ScatterND with a reduction."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked, like
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.plugins.scatter.scatter import ScatterElements, ScatterND
from trtbuild.plugins.spec import MAX_RANK


def _reduces(node: ir.Node, unit: Unit) -> bool:
    """Return whether it reduces, and is not one for which TensorRT has a plugin of its own."""
    is_stock = (node.op_type, unit.backend.name) == ("ScatterElements", "tensorrt")
    return node.attributes.get_string("reduction", "none") != "none" and not is_stock


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    expect(len(x.dims[0]) <= MAX_RANK, f"it has more than {MAX_RANK} axes")
    is_sliced = x.node.op_type == "ScatterND"
    expect(not is_sliced or x.dims[1][-1:] != (0,), "its rows of indices are empty")
    operator = like(x.node, ScatterND) if is_sliced else like(x.node, ScatterElements)
    return checked(emit, operator, *inputs_of(x.node))


MATCHER = Matcher("ScatterElements ScatterND", "scatter", _make, _reduces)
