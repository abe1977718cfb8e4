"""The resizing of a detector's image, where every last bit counts."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import input_at
from trtbuild.plugins.fpn.bilinear import Bilinear

_PLAIN = {
    "coordinate_transformation_mode": "half_pixel",
    "antialias": 0,
    "axes": None,
    "keep_aspect_ratio_policy": "stretch",
}


@fusion("fpn", when=lambda unit: unit.options.is_exact and any(map(is_ours, unit.model.graph)))
def fuse_resize(unit: Unit) -> Iterator[Region]:
    editor, sizes = Editor(unit.model.graph), unit.shapes
    for node in unit.nodes("Resize"):
        x = sizes.operands(node)
        image, target = input_at(node, 0), input_at(node, 3)
        if not (x and image and target and image.dtype == ir.DataType.FLOAT):
            continue
        is_plain = all(x.attribute(name, value) == value for name, value in _PLAIN.items())
        is_image = len(x.dims[0]) == 4 and tuple(x.numbers(3) or ())[:2] == x.dims[0][:2]
        if is_plain and is_image and x.attribute("mode") == "linear":
            swap = Emitter(editor, node).replace_anchor
            yield Region(node, functools.partial(swap, Bilinear(), image, target))
