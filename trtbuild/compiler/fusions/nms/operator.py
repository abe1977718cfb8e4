"""NonMaxSuppression, wherever it sits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, explain, inputs_of, source
from trtbuild.compiler.analysis.shape_rules import slices
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, constant, input_at, op
from trtbuild.plugins.nms.indices import Nms
from trtbuild.plugins.spec import FLOATS
from trtbuild.shapes.intervals import LARGEST_DIM, equal
from trtbuild.shapes.symbolic import Size, substitute


def is_nms(node: ir.Node | None) -> bool:
    return op(node) == "NonMaxSuppression"


def drop_guards(model: ir.Model, sizes: Sizes) -> None:
    """Inline `If(there are no boxes, nothing, NMS)`: of no boxes, NMS keeps nothing anyway."""
    editor = Editor(model.graph)
    for node in list(model.graph):
        if op(node) == "If" and any(map(is_nms, all_nodes([node]))):
            if (branch := _guarded_branch(node, sizes)) is not None:
                editor.inline(node, branch)
            else:
                explain(node, "it does more than skip NMS when there are no boxes")


def _guarded_branch(node: ir.Node, sizes: Sizes) -> ir.Graph | None:
    condition = sizes.contents.get(inputs_of(node)[0])
    then, otherwise = (node.attributes[f"{n}_branch"].as_graph() for n in ("then", "else"))
    for idle, busy in ((then, otherwise), (otherwise, then)):
        makers = {
            source(value, VIEWS | {"Gather", "Slice", "Cast"}).producer() for value in busy.outputs
        }
        nms = makers.pop()
        if condition is None or makers or nms is None or not is_nms(nms):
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
    """Whether it is 0 when `count` is."""
    return count is not None and substitute(size, lambda s: 0 if s == count else s) == 0


def is_fusable(node: ir.Node) -> bool:
    dtypes = [value.dtype for value in inputs_of(node)[:2]]
    return is_nms(node) and all(dtype and dtype.numpy().name in FLOATS for dtype in dtypes)


def emit_nms(
    emit: Emitter, node: ir.Node, sizes: Sizes, *, padded: bool, mask: ir.Value | None = None
) -> Sequence[ir.Value]:
    """Our operator for `node`. Boxes that `mask` rules out are never chosen."""
    boxes, scores = inputs_of(node)[:2]
    defaults = [0], *np.array([[0], [np.nan]], np.float32)
    limit, iou, threshold = (input_at(node, 2 + n) or emit.value(defaults[n]) for n in range(3))
    if mask is not None:
        scores = hide(emit, scores, mask, lowest=True)
        threshold = input_at(node, 4) or emit.value(np.array([-np.inf], np.float32))
    known = constant(limit)
    room = min(_rows_used(node.outputs[0], sizes), LARGEST_DIM if known is None else known.item())
    operator = Nms(bool(node.attributes.get_int("center_point_box", 0)), max(room, 0), padded)
    settings = limit, emit.cast(iou, ir.DataType.FLOAT), emit.cast(threshold, ir.DataType.FLOAT)
    return emit.operator(operator, boxes, scores, *settings)


def hide(emit: Emitter, scores: ir.Value, mask: ir.Value, *, lowest: bool) -> ir.Value:
    """Infinite where `mask` is false, and beyond all the others, even those that were infinite."""
    assert scores.dtype is not None
    dtype, sign = scores.dtype.numpy(), -1 if lowest else 1
    finite = emit("Max" if lowest else "Min", scores, np.array(sign * scores.dtype.max, dtype))
    return emit("Where", mask, finite, np.array(sign * np.inf, dtype))


def _rows_used(value: ir.Value, sizes: Sizes) -> int:
    """torchvision sets no limit, and slices the result. Knowing that lets NMS stop early."""
    rows = sizes.dims[value][0]
    while len(value.uses()) == 1 and not value.is_graph_output():
        (user,) = value.consumers()
        x = sizes.operands(user)
        if x is None or user.inputs[0] is not value or x.dims[0][:1] != (rows,):
            break
        cuts = slices(x) if op(user) == "Slice" else None
        match cuts:
            case [(0, 0, int(end), 1)] if end >= 0:
                return min(end, LARGEST_DIM)
        picks_columns = (cuts and all(cut[0] for cut in cuts)) or (
            op(user) == "Gather" and x.axis()
        )
        if not picks_columns and op(user) not in VIEWS | {"Cast"}:
            break
        value = user.outputs[0]
    return LARGEST_DIM
