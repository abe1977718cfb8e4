"""A convolution whose windows tile the image, as a patch embedding's do, is one matrix product."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, is_named, op

_SMALLEST = 64
"""Pixels in a patch. Convolution kernels are good at smaller windows."""


def is_patch_embedding(node: ir.Node) -> bool:
    weights = constant(node.inputs[1]) if op(node) == "Conv" else None
    if weights is None or weights.ndim != 4 or weights[0, 0].size < _SMALLEST:
        return False
    attributes = node.attributes
    return (
        tuple(attributes.get_ints("strides", ())) == weights.shape[2:]
        and attributes.get_int("group", 1) == 1
        and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and not any(attributes.get_ints("pads", ()))
        and set(attributes.get_ints("dilations", ())) <= {1}
    )


@compiler_pass(
    when=lambda unit: (
        unit.precision.is_reduced and any(map(is_patch_embedding, unit.nodes("Conv")))
    ),
    opset=11,
    rewrite="patches",
)
def patches_as_matmul(unit: Unit) -> None:
    """Rewrite each, cutting off the pixels that no whole patch covers."""
    editor = Editor(unit.model.graph)
    for node in filter(is_patch_embedding, unit.nodes("Conv")):
        (x, *_), result, weights = inputs_of(node), node.outputs[0], constant(node.inputs[1])
        if weights is None or is_named([result], unit.spared):
            continue
        emit, (count, channels, *patch) = Emitter(editor, node), weights.shape
        shape = emit("Shape", x)
        batch, grid = emit.slice(shape, 0, 0, 1), emit("Div", emit.slice(shape, 0, 2), patch)
        rows, columns = emit.slice(grid, 0, 0, 1), emit.slice(grid, 0, 1)
        whole = emit("Slice", x, [0, 0], emit("Mul", grid, patch), [2, 3])
        dims = emit("Concat", batch, [channels], rows, patch[:1], columns, patch[1:], axis=0)
        tiles = emit("Transpose", emit("Reshape", whole, dims), perm=[0, 2, 4, 1, 3, 5])
        matrix = np.ascontiguousarray(weights.reshape(count, -1).T)
        flat = emit.standing_for([x]).reshape(tiles, -1, len(matrix))
        dims, emit = emit("Concat", batch, grid, [count], axis=0), emit.standing_for([result])
        y = emit("MatMul", flat, matrix)
        y = emit("Add", y, bias) if (bias := input_at(node, 2)) else y
        editor.replace(result, emit("Transpose", emit("Reshape", y, dims), perm=[0, 3, 1, 2]))
