"""Give as constants the axes and sizes that TensorRT needs so, if the profile settles them."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op
from trtbuild.shapes.feeds import Array

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_OPERANDS = {
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS.split()},
    **dict.fromkeys(("CumSum", "OneHot", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("Pad", "Slice"), (3,)),
    "STFT": (1, 2, 3),
}


def _settled(place: Place) -> dict[int, Array]:
    computed = (n for n in _OPERANDS[op(place.node)] if constant(place.input(n)) is None)
    return {index: array for index in computed if (array := place.settled(index)) is not None}


def _as_constants(place: Place, emit: Emitter) -> Results:
    for index, array in _settled(place).items():
        is_pad = op(place.node) == "Pad"  # ONNX's inference reads no int32 axes of that.
        place.node.replace_input_with(index, emit.value(array.astype("int64") if is_pad else array))
    return place.node.outputs


REWRITE = Rewrite(" ".join(_OPERANDS), _as_constants, _settled)
