"""Give a Resize a scale for every axis, as TensorRT takes `axes` only with sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _has_axes(place: Place) -> bool:
    is_plain = place.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
    return bool(place.attribute("axes") and place.input(2) and not place.input(3) and is_plain)


def _for_every_axis(place: Place, emit: Emitter) -> Results:
    axes = [axis % place.rank() for axis in place.attribute("axes")]
    sources = [axes.index(axis) if axis in axes else len(axes) for axis in range(place.rank())]
    scales: Any = place.settled(2)
    if scales is None:
        scales = emit("Gather", emit("Concat", place.input(2), np.ones(1, "f"), axis=0), sources)
    else:
        scales = np.append(scales, np.float32(1))[sources]
    return place.again(emit, place.x, None, scales, axes=None)


REWRITE = Rewrite("Resize", _for_every_axis, _has_axes)
