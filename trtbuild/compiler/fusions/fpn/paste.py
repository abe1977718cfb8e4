"""torchvision's Loop that pastes masks into images. Its state grows, so TensorRT cannot parse it.

The loop is found by what it reads, and replaced only if it is made of what pasting needs and
nothing else, and the operator gives the same on boxes inside the image and across each edge.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import agrees, expect, expect_only, region
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, constant, op, reads
from trtbuild.plugins.fpn.paste import PasteMasks
from trtbuild.plugins.spec import FLOATS

_OPERATORS = RESHAPES | {
    "Loop", "Concat", "Gather", "Slice", "Shape", "ConstantOfShape", "Expand", "Cast", "Resize",
    "Add", "Sub", "Mul", "Equal", "Where", "ReduceMax", "ReduceMin",
}  # fmt: skip
_TRIAL_BOXES = np.array(
    [
        [3, 2, 20, 30],
        [-9, -4, 400, 300],
        [5, 7, 5, 7],
        [0, 1, 9, 2],
        [30, 25, 44, 36],
        [1, 0, 45, 37],
    ]
)


@fusion("fpn", when=lambda unit: unit.has("Loop") and unit.has("Resize"))
def fuse_mask_pasting(unit: Unit) -> Iterator[Region]:
    model, sizes, editor = unit.model, unit.shapes, Editor(unit.model.graph)
    for node in unit.nodes("Loop"):
        if resizes := [inner for inner in all_nodes([node]) if op(inner) == "Resize"]:
            swap = functools.partial(_fuse, model, sizes, Emitter(editor, node), node, resizes[0])
            yield Region(node, swap, needed=True)


def _fuse(
    model: ir.Model, sizes: ShapeAnalysis, emit: Emitter, loop: ir.Node, resize: ir.Node
) -> None:
    state = loop.inputs[-1]
    expect(len(loop.inputs) == 3 and len(loop.outputs) == 1, "it has several results")
    dims = sizes.dims.get(state, ()) if state else ()
    expect(len(dims) == 3 and dims[0] == 0, "it does not start from an empty stack of images")
    assert state is not None
    given = [value for value in reads(loop) if value is not state and constant(value) is None]
    numbers = [value for value in given if value in sizes.contents]
    tensors = sorted(set(given) - set(numbers), key=lambda v: -len(sizes.dims.get(v, ())))
    expect([len(sizes.dims.get(v, ())) for v in tensors] == [4, 2], "it reads other tensors")
    masks, boxes = tensors
    typed = masks.dtype and masks.dtype.numpy().name in FLOATS and boxes.dtype == ir.DataType.INT64
    expect(typed, "its masks or boxes have another type")

    mode = resize.attributes.get_string("coordinate_transformation_mode")
    operator = PasteMasks(mode == "pytorch_half_pixel")
    trial = dict(zip((*sizes.dims[masks], *dims[1:]), (6, 1, 9, 8, 37, 45), strict=True))
    trial |= {dim: dim for dim in trial if isinstance(dim, int)}
    size = [trial[dim] for dim in dims[1:]]
    pictures = np.random.default_rng(0).random([trial[dim] for dim in sizes.dims[masks]])
    places = np.resize(_TRIAL_BOXES, (len(pictures), 4))
    held = [sizes.contents[value] for value in numbers]
    expect(all(dim in trial for array in held for dim in array.flat), "it reads other sizes")
    feed = [pictures, places, np.zeros((0, *size)), *(np.vectorize(trial.get)(x) for x in held)]
    theirs = region(model, [masks, boxes, state, *numbers], loop.outputs[0])(feed)
    (ours,) = operator.reference(pictures.astype(theirs.dtype), places, np.array(size))
    expect(agrees(ours[:, 0], theirs), "it gives other results")
    expect_only(all_nodes([loop]), _OPERATORS, range(-1, 4))

    maker = state.producer()
    shape = maker.inputs[0] if maker and op(maker) == "ConstantOfShape" else emit("Shape", state)
    assert shape is not None
    (images,) = emit.operator(operator, masks, boxes, emit.slice(shape, 0, 1))
    # The images are large, so the axis that torchvision adds next must not cost a copy.
    for user in loop.outputs[0].consumers():
        if op(user) == "Unsqueeze":
            axes = user.attributes.get_ints("axes") or np.asarray(constant(user.inputs[-1])).ravel()
            if list(axes) in ([1], [-3]):
                emit.editor.replace(user.outputs[0], images)
    emit.editor.replace(loop.outputs[0], emit("Gather", images, 0, axis=1))
