"""Name the axes of a Squeeze that has none, as TensorRT takes no dynamic axis to be 1."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _may_drop_a_dynamic_axis(place: Place) -> bool:
    if place.input(1) or place.attribute("axes"):
        return False
    return not all(isinstance(size, int) for size in place.dims())


def _with_axes(place: Place, emit: Emitter) -> Results:
    spans = [*map(place.span, place.dims())]
    is_settled = all(low == high or low > 1 for low, high in spans)
    expect(is_settled, "an axis is 1 for only part of the profile")
    axes = [axis for axis, (low, _) in enumerate(spans) if low == 1]
    if not axes:
        return [place.x]
    return [
        emit("Squeeze", place.x, axes) if place.opset >= 13 else emit("Squeeze", place.x, axes=axes)
    ]


REWRITE = Rewrite("Squeeze", _with_axes, _may_drop_a_dynamic_axis)
