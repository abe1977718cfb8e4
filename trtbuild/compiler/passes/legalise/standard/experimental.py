"""Write out the early operators that ONNX has dropped or changed, and that ONNX Runtime keeps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _formula(formula: Callable[..., ir.Value]) -> Callable[[Place, Emitter], Results]:
    def make(place: Place, emit: Emitter) -> Results:
        alpha = place.attribute("alpha", place.attribute("scale", 1.0))
        return [formula(emit.typed(place.dtype), place.x, alpha, place.attribute("beta", 0.0))]

    return make


_FORMULAS: dict[str, Callable[..., ir.Value]] = {
    "Affine": lambda e, x, a, b: e("Add", e("Mul", x, a), b),
    "Scale": lambda e, x, a, b: e("Mul", x, a),
    "ScaledTanh": lambda e, x, a, b: e("Mul", e("Tanh", e("Mul", x, b)), a),
    "ParametricSoftplus": lambda e, x, a, b: e("Mul", e("Softplus", e("Mul", x, b)), a),
}
_THRESHOLD = _formula(lambda e, x, a, b: e("Mul", x, e.cast(e("Greater", x, a), x.dtype)))


def _image_scaler(place: Place, emit: Emitter) -> Results:
    bias = np.array(place.attribute("bias", [0.0]), place.dtype.numpy()).reshape(-1, 1, 1)
    return [
        emit("Add", emit.typed(place.dtype)("Mul", place.x, place.attribute("scale", 1.0)), bias)
    ]


def _crop(place: Place, emit: Emitter) -> Results:
    left, top, right, bottom = place.attribute("border")
    ends = [-bottom or 2**62, -right or 2**62]
    if size := place.attribute("scale"):
        ends = [top + size[0], left + size[1]]
    if place.opset < 10:
        return [emit("Slice", place.x, starts=[top, left], ends=ends, axes=[2, 3])]
    return [emit("Slice", place.x, [top, left], ends, [2, 3])]


def _mean_and_variance(place: Place, emit: Emitter) -> Results:
    axes = list(
        place.attribute("axes", [0, 1, 2, 3] if place.attribute("across_channels") else [0, 2, 3])
    )
    x = emit("Sub", place.x, emit("ReduceMean", place.x, axes=axes))
    if not place.attribute("normalize_variance", 1):
        return [x]
    return [emit("Div", x, emit("Sqrt", emit("ReduceMean", emit("Mul", x, x), axes=axes)))]


def _each_position_alone(place: Place, emit: Emitter) -> Results:
    x, scale, bias, mean, variance = inputs_of(place.node)
    spread = emit(
        "Sqrt", emit.typed(place.dtype)("Add", variance, place.attribute("epsilon", 1e-5))
    )
    return [emit("Add", emit("Mul", emit("Sub", x, mean), emit("Div", scale, spread)), bias)]


REWRITES = (
    *(Rewrite(name, _formula(formula), opset=7) for name, formula in _FORMULAS.items()),
    Rewrite("ThresholdedRelu", _THRESHOLD, lambda place: place.opset < 10 and place.x.dtype),
    Rewrite("ImageScaler", _image_scaler, opset=7),
    Rewrite("Crop", _crop),
    Rewrite("MeanVarianceNormalization", _mean_and_variance, lambda place: place.opset < 13),
    Rewrite(
        "BatchNormalization",
        _each_position_alone,
        lambda place: place.attribute("spatial") == 0 and len(place.node.outputs) == 1,
    ),
)
