"""Remove the If that exporters put around NMS."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, explain, inputs_of, source
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.structure import all_nodes, op
from trtbuild.shapes.intervals import equal
from trtbuild.shapes.symbolic import Size, substitute


@compiler_pass(when=lambda unit: unit.has("If") and unit.has("NonMaxSuppression"))
def drop_nms_guards(unit: Unit) -> None:
    """Inline `If(there are no boxes, nothing, NMS)`: of no boxes, NMS keeps nothing anyway."""
    editor, sizes = Editor(unit.model.graph), unit.shapes
    for node in unit.nodes("If"):
        if "NonMaxSuppression" in map(op, all_nodes([node])):
            if (branch := _guarded_branch(node, sizes)) is not None:
                editor.inline(node, branch)
            else:
                explain(node, "it does more than skip NMS when there are no boxes")


def _guarded_branch(node: ir.Node, sizes: ShapeAnalysis) -> ir.Graph | None:
    condition = sizes.contents.get(inputs_of(node)[0])
    then, otherwise = (node.attributes[f"{n}_branch"].as_graph() for n in ("then", "else"))
    for idle, busy in ((then, otherwise), (otherwise, then)):
        makers = {
            source(value, VIEWS | {"Gather", "Slice", "Cast"}).producer() for value in busy.outputs
        }
        nms = makers.pop()
        if condition is None or makers or nms is None or op(nms) != "NonMaxSuppression":
            continue
        boxes = sizes.dims.get(inputs_of(nms)[0], ())
        skips: Size = condition.item() if idle is then else 1 - condition.item()
        pairs = [
            (sizes.dims.get(a), sizes.dims.get(b))
            for a, b in zip(idle.outputs, busy.outputs, strict=True)
        ]
        count = sizes.dims.get(nms.outputs[0], (None,))[0]
        is_empty = all(a and b and a == (0, *b[1:]) and _vanishes(b[0], count) for a, b in pairs)
        if len(boxes) == 3 and is_empty and skips in [equal(boxes[1] * n, 0) for n in (1, 4)]:
            return busy
    return None


def _vanishes(size: Size, count: Size | None) -> bool:
    """Return whether it is 0 when `count` is."""
    return count is not None and substitute(size, lambda s: 0 if s == count else s) == 0
