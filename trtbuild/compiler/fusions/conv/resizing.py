"""A Resize with channels last, and the residual that a feature pyramid adds to it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of, users
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv.convolutions import residual_of
from trtbuild.compiler.fusions.conv.layouts import TO_LAST, Layouts, is_half
from trtbuild.compiler.fusions.conv.propagation import again, is_packed, permuted
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at
from trtbuild.plugins.conv.interpolate import Interpolate
from trtbuild.plugins.conv.join import JoinChannels

_REPEATING = {
    Interpolate("nearest", "asymmetric", "floor"),
    *(
        Interpolate("nearest", place, f"round_prefer_{way}")
        for place in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
}
"""The modes that, at a whole scale, repeat each pixel."""


def carry_resize(x: Operands, emit: Emitter, layouts: Layouts) -> list[ir.Node]:
    """Emit it on NHWC, and return the nodes after it that it takes in."""
    named = "mode", "coordinate_transformation_mode", "nearest_mode"
    modes = Interpolate(*(x.attribute(name, getattr(Interpolate, name)) for name in named))
    is_plain = len(x.dims[0]) == 4 and len(x.dims) > 2 and x.attribute("axes") is None
    is_plain &= modes.mode != "cubic" and not x.attribute("antialias")
    is_cropping = modes.coordinate_transformation_mode == "tf_crop_and_resize"
    expect(is_plain and not is_cropping, "it needs its channels first")

    nhwc, result = layouts.of(emit, inputs_of(x.node)[0]), x.node.outputs[0]
    which = 3 if input_at(x.node, 3) and x.dims[3] != (0,) else 2
    given, residual = emit.value(x.node.inputs[which]), residual_of(result, layouts)
    scales = constant(given) if which == 2 else None
    if scales is not None and modes in _REPEATING and is_packed(x, 0) and not residual:
        factor = int(scales[-1])
        if scales.tolist() == [1, 1, factor, factor]:
            (layouts.made[result],) = emit.operator(JoinChannels((factor,)), nhwc)
            return []
    if which == 3:
        is_sized = x.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        is_sized &= x.contents[3] is not None and x.dims[0][:2] == layouts.dims[result][:2]
    else:
        is_sized = scales is not None and scales[:2].tolist() == [1, 1]
    if not (is_sized and modes.is_known and is_half(nhwc)):
        inputs = [nhwc, *x.node.inputs[1:]]
        inputs[which] = permuted(emit, given, TO_LAST)
        (layouts.made[result],) = again(x, emit, inputs)
        return []

    if scales is None:
        sizes = emit.slice(given, 0, 2)
    else:
        old = emit.cast(emit.slice(emit("Shape", nhwc), 0, 1, 3), ir.DataType.FLOAT)
        new = emit("Floor", emit("Mul", old, scales[2:].astype(np.float32)))
        sizes = emit.cast(new, ir.DataType.INT64)
        modes = replace(modes, scales=tuple(scales[2:].tolist()))
    added, taken = ([layouts.of(emit, residual)], users(result)) if residual else ([], [])
    (made,) = emit.operator(modes, nhwc, *added, sizes)
    layouts.absorbed[result] = layouts.made[taken[0].outputs[0] if taken else result] = made
    return taken
