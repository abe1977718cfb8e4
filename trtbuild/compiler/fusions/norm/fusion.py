"""Put our norms in. The downcast then sees one node, whose statistics are in FP32."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.norm.spellings import REDUCTIONS, WHOLE_NORMS, Spelling, norm_at
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Pass, Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import is_named, op, stand_for
from trtbuild.plugins.norm.norm import Norm
from trtbuild.plugins.norm.tiling import MAX_WIDTH


@fusion("norm", when=lambda unit: unit.has(*WHOLE_NORMS, *REDUCTIONS))
def fuse_norms(unit: Unit) -> Iterator[Region]:
    """Yield each LayerNorm and RMS norm."""
    sizes, editor, seen = unit.shapes, Editor(unit.model.graph), set[ir.Node]()
    for node in unit.nodes(*WHOLE_NORMS, *REDUCTIONS):
        if node in seen:
            continue
        if found := norm_at(node, sizes):
            seen.update(nodes := found.nodes)
            faster = False
            replace = functools.partial(_replace, found, unit, sizes, editor)
            yield Region(node, replace, faster=faster, parts=nodes)
        elif op(node) in WHOLE_NORMS:
            why = "its width, scale or bias is not constant, or it is in float64"
            yield Region(node, functools.partial(expect, False, why), faster=False)


def _replace(found: Spelling, unit: Unit, sizes: ShapeAnalysis, editor: Editor) -> None:
    x, old, axes, dims = found.x, found.result, found.axes, sizes.dims[found.x]
    inner = [value for node in found.nodes for value in node.outputs if value is not old]
    expect(not is_named(inner, unit.spared), "part of it is named for FP32")
    expect(len(found.scale) <= MAX_WIDTH, f"its rows are longer than {MAX_WIDTH:,}")
    anchor = old.producer()
    assert anchor is not None
    assert old.dtype is not None
    before, after = (Emitter(editor, anchor, [value]) for value in (x, old))
    order = [*(axis for axis in range(len(dims)) if axis not in axes), *axes]
    is_moved, kept = order != sorted(order), [0] * (len(dims) - len(axes))
    x = x if x.dtype == old.dtype else before.cast(x, ir.DataType.FLOAT)
    x = before("Transpose", x, perm=order) if is_moved else x
    x = before.reshape(x, *kept, len(found.scale)) if axes[1:] else x
    has_scale, has_bias = bool(np.any(found.scale != 1)), bool(np.any(found.bias))
    norm = Norm(
        found.variance.epsilon,
        found.variance.centred,
        has_scale=has_scale,
        has_bias=has_bias,
        constant_weights=True,
    )
    (y,) = after.operator(norm, x, *[found.scale] * has_scale, *[found.bias] * has_bias)
    stand_for(y, [old])
    y = after("Reshape", y, [*kept, *(dims[axis] for axis in axes)]) if axes[1:] else y
    y = after("Transpose", y, perm=np.argsort(order).tolist()) if is_moved else y
    y = after.cast(y, old.dtype)
    y.shape, sizes.dims[y] = old.shape, dims
    editor.take_over(old, y)


fuse_norm_inputs = Pass("fuse-norm-inputs", lambda unit: None, lambda unit: False)
