"""Remove an `as_strided` that moves nothing, which PyTorch's exporter puts after global pooling.

It is a Gather from the flattened tensor, at indices that are sums of ranges.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.unit import Unit
from trtbuild.model.edit import Editor
from trtbuild.model.structure import op
from trtbuild.shapes.symbolic import product

Steps = dict[int, int]
"""What a step along each axis adds to a tensor that starts at 0. Axes count from the end."""


def drop_strided_copies(unit: Unit) -> None:
    editor, sizes = Editor(unit.model.graph), unit.shapes
    for node in unit.nodes("Gather"):
        flat, indices = inputs_of(node)
        maker = flat.producer()
        if maker and op(maker) == "Reshape" and len(sizes.dims.get(flat, ())) == 1:
            x, dims = inputs_of(maker)[0], sizes.dims.get(indices)
            if dims and dims == sizes.dims.get(x):
                axes = (axis for axis in range(-len(dims), 0) if dims[axis] != 1)
                if _steps(indices, sizes) == {axis: product(dims[axis:][1:]) for axis in axes}:
                    editor.replace(node.outputs[0], x)


def _steps(value: ir.Value, sizes: ShapeAnalysis) -> Steps | None:
    if (array := sizes.constant(value)) is not None:
        axes = [axis for axis in range(-array.ndim, 0) if array.shape[axis] > 1]
        steps = {axis: int(array.take(1, axis).flat[0]) for axis in axes if array.size}
        grid = np.indices(array.shape)
        return steps if (array == sum(by * grid[a] for a, by in steps.items())).all() else None
    node = value.producer()
    x = sizes.operands(node) if node and value in sizes.dims else None
    if node is None or x is None:
        return None
    if op(node) == "Range":
        step = sizes.constant(node.inputs[2])
        return {-1: int(step.item())} if step is not None and x.numbers(0) == [0] else None
    if (
        op(node) not in ("Add", "Mul", "Unsqueeze")
        or (own := _steps(inputs_of(node)[0], sizes)) is None
    ):
        return None
    if op(node) == "Add":  # Where two vary along one axis, either might be broadcast.
        other = _steps(inputs_of(node)[1], sizes)
        return None if other is None or own.keys() & other.keys() else own | other
    if op(node) == "Mul":
        by = sizes.constant(node.inputs[1])
        is_number = by is not None and by.size == 1
        return (
            {a: step * int(by.item()) for a, step in own.items()}
            if by is not None and is_number
            else None
        )
    rank, added = len(sizes.dims[value]), x.numbers(1, "axes") or []
    kept = [a for a in range(-rank, 0) if a not in added and a + rank not in added]
    return {kept[axis]: step for axis, step in own.items()} if len(kept) == len(x.dims[0]) else None
