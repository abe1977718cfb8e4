"""Which nodes treat the rows of an axis one by one, so that padded rows cannot reach real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtbuild.compiler.analysis.matching import VIEWS
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, Operands, slices
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import op

PER_IMAGE = {
    "Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool",
    "BatchNormalization", "InstanceNormalization", "GroupNormalization", "Resize", "DepthToSpace",
}  # fmt: skip
_DEFAULT_AXES = {"Concat": 0, "Split": 0, "Gather": 0, "ArgMax": 0, "ArgMin": 0, "TopK": -1}


def is_rowwise(x: Operands, padded: Mapping[int, int]) -> bool:
    """Return whether a node keeps rows apart, given each input's padded axis. Sizes aside."""
    kind, axis = op(x.node), next(iter(padded.values()))
    if kind in ELEMENTWISE:
        divisor = x.node.inputs[1] if kind in ("Div", "Mod") and 1 in padded else None
        return not (divisor and divisor.dtype and divisor.dtype.is_integer())
    if (operator := operator_of(x.node)) or kind == "RoiAlign":
        return padded == dict.fromkeys(operator.row_inputs if operator else (1, 2), 0)
    if kind == "Concat":
        return x.axis() != axis and len(padded) == len(x.dims)
    if list(padded) != [0]:
        return False
    if kind in PER_IMAGE or (kind == "Gemm" and not x.attribute("transA")):
        return axis == 0 and not x.attribute("training_mode")
    touched = touched_axes(x)
    return touched is not None and axis not in touched


def touched_axes(x: Operands) -> Sequence[int] | None:
    """Return the first input's axes along which values move or combine, or None if unknown."""
    kind, rank = op(x.node), len(x.dims[0])
    if kind in VIEWS or kind == "Expand":
        return ()
    if kind in _DEFAULT_AXES:
        return [x.axis(_DEFAULT_AXES[kind])]
    if kind == "LayerNormalization":
        return range(x.axis(-1), rank)
    if kind in ("Softmax", "LogSoftmax"):  # Before opset 13, it took in the later axes too.
        opset = x.node.graph.opset_imports.get("", 1) if x.node.graph else 1
        return [x.axis(-1)] if opset >= 13 else range(x.axis(1 if rank > 1 else 0), rank)
    if kind.startswith("Reduce"):
        return x.axes(1, ()) or range(rank)
    if kind == "MatMul":
        return [rank - 1]
    if kind == "Slice" and (cuts := slices(x)) is not None:
        return [cut[0] for cut in cuts]
    if kind == "Pad" and len(x.dims) < 4 and (pads := x.numbers(1, "pads")):
        return [axis for axis in range(rank) if (pads[axis], pads[axis + rank]) != (0, 0)]
    return None
