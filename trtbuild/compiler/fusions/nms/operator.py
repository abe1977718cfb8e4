"""Our operator in the place of one NonMaxSuppression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, inputs_of
from trtbuild.compiler.analysis.shape_rules import slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, op
from trtbuild.plugins.nms.indices import Nms
from trtbuild.shapes.intervals import LARGEST_DIM


def emit_nms(
    emit: Emitter,
    node: ir.Node,
    sizes: ShapeAnalysis,
    *,
    padded: bool,
    mask: ir.Value | None = None,
) -> Sequence[ir.Value]:
    """Emit our operator for `node`. Boxes that `mask` rules out are never chosen."""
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
    """Emit scores that are infinite where `mask` is false, and beyond all the others."""
    assert scores.dtype is not None
    dtype, sign = scores.dtype.numpy(), -1 if lowest else 1
    finite = emit("Max" if lowest else "Min", scores, np.array(sign * scores.dtype.max, dtype))
    return emit("Where", mask, finite, np.array(sign * np.inf, dtype))


def _rows_used(value: ir.Value, sizes: ShapeAnalysis) -> int:
    """Return how many rows are read. torchvision sets no limit, but slices the result."""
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
