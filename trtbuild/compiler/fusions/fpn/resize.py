"""The resizing of a detector's image, where every last bit counts."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import input_at, op
from trtbuild.plugins.fpn.bilinear import Bilinear

_PLAIN = {
    "coordinate_transformation_mode": "half_pixel",
    "antialias": 0,
    "axes": None,
    "keep_aspect_ratio_policy": "stretch",
}


def fuse_resize(model: ir.Model, sizes: Sizes) -> None:
    editor = Editor(model.graph)
    for node in list(model.graph):
        x = sizes.operands(node) if op(node) == "Resize" else None
        image, target = input_at(node, 0), input_at(node, 3)
        if not (x and image and target and image.dtype == ir.DataType.FLOAT):
            continue
        is_plain = all(x.attribute(name, value) == value for name, value in _PLAIN.items())
        is_image = len(x.dims[0]) == 4 and tuple(x.numbers(3) or ())[:2] == x.dims[0][:2]
        if is_plain and is_image and x.attribute("mode") == "linear":
            editor.replace(
                node.outputs[0], *Emitter(editor, node).operator(Bilinear(), image, target)
            )
