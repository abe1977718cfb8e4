"""Layer norms and RMS norms, with the residual sums that ONNX Runtime fuses into them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.contrib.parts import (
    OPSET,
    float_type,
    measured,
    microsoft,
    plus,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter

_FLOAT = ir.DataType.FLOAT


def _rms_norm(
    place: Place, emit: Emitter, x: ir.Value, gain: int, axes: list[int], epsilon: float
) -> tuple[ir.Value, ir.Value]:
    """Emit the norm, whose gain is that input, and the root that it divides by."""
    is_half = float_type(place, 0, gain).bitwidth == 16
    x = emit.cast(x, _FLOAT) if is_half else x
    dtype = np.float32 if is_half else float_type(place, 0, gain).numpy()
    squares = measured(place, emit("Pow", x, np.array(2, dtype)), "squares")
    mean = place.reduce(emit, "ReduceMean", squares, axes, 1)
    root = emit("Sqrt", emit("Add", mean, np.array(place.attribute("epsilon", epsilon), dtype)))
    normal, own = emit("Div", x, root), float_type(place, gain)
    is_cast = is_half or own != float_type(place, 0, gain)
    return emit("Mul", emit.cast(normal, own) if is_cast else normal, place.input(gain)), root


def _simplified(place: Place, emit: Emitter) -> Results:
    axis = place.attribute("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else place.rank()))
    y, root = _rms_norm(place, emit, place.x, 1, axes, 1e-5)
    return [y, emit("Reciprocal", root)]


simplified_layer_norm = Rewrite("SimplifiedLayerNormalization", _simplified, opset=OPSET)


def _sum(place: Place, emit: Emitter, bias: int) -> ir.Value:
    expect(not place.uses(1) and not place.uses(2), "its statistics are used")
    return measured(place, plus(emit, place.x, place.input(bias), place.input(1)), "sum")


@microsoft("SkipLayerNormalization")
def skip_layer_norm(place: Place, emit: Emitter) -> Results:
    total, epsilon = _sum(place, emit, 4), place.attribute("epsilon", 1e-12)
    affine = filter(None, place.node.inputs[2:4])
    return [emit("LayerNormalization", total, *affine, axis=-1, epsilon=epsilon), None, None, total]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(place: Place, emit: Emitter) -> Results:
    total = _sum(place, emit, 3)
    return [_rms_norm(place, emit, total, 2, [-1], 1e-12)[0], None, None, total]


@microsoft("BiasAdd")
def bias_add(place: Place, emit: Emitter) -> Results:
    return [plus(emit, *place.node.inputs)]  # type: ignore[arg-type]
