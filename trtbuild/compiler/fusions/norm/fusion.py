"""Put our norms in. The downcast then sees one node, whose statistics are in FP32."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.norm.groups import GROUP_NORMS, Grouped, group_norm_at
from trtbuild.compiler.fusions.norm.inputs import fuse_norm_inputs as fuse_norm_inputs
from trtbuild.compiler.fusions.norm.spellings import REDUCTIONS, WHOLE_NORMS, Spelling, norm_at
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import is_named, op, stand_for
from trtbuild.plugins.norm.group import GroupNorm, slice_of
from trtbuild.plugins.norm.norm import Norm
from trtbuild.plugins.norm.tiling import MAX_WIDTH
from trtbuild.shapes.feeds import Array

_ANCHORS = (*WHOLE_NORMS, *GROUP_NORMS, *REDUCTIONS)


@fusion("norm", when=lambda unit: unit.has(*_ANCHORS))
def fuse_norms(unit: Unit) -> Iterator[Region]:
    """Yield each LayerNorm, RMS norm, group norm and instance norm."""
    sizes, editor, seen = unit.shapes, Editor(unit.model.graph), set[ir.Node]()
    has_signals = any(len(sizes.dims.get(n.outputs[0], ())) == 3 for n in unit.nodes("Conv"))
    for node in unit.nodes(*_ANCHORS):
        if node in seen:
            continue
        if found := (group_norm_at if op(node) in GROUP_NORMS else norm_at)(node, sizes):
            seen.update(nodes := found.nodes)
            replace = functools.partial(_replace, found, unit, sizes, editor)
            is_faster = _repays(found, unit, sizes, has_signals)
            yield Region(node, replace, faster=is_faster, parts=nodes)
        elif op(node) not in REDUCTIONS:
            why = "its width, scale or bias is not constant, or it is in float64"
            yield Region(node, functools.partial(expect, False, why), faster=False)


def _repays(found: Spelling | Grouped, unit: Unit, sizes: ShapeAnalysis, has_signals: bool) -> bool:
    """Estimate it. An NHWC region cancels the Transposes of an image, or of a convolved signal."""
    rank, saves = len(sizes.dims[found.x]), estimate.LAUNCH / 2
    is_in_region = rank == 4 or (rank == 3 and has_signals)
    if unit.policy.estimates and found.axes[0] + len(found.axes) < rank and not is_in_region:
        saves -= 8 * estimate.elements(unit, found.result) / estimate.BYTES_PER_MICROSECOND
    return estimate.repays(unit, found.nodes, saves)


def _replace(found: Spelling | Grouped, unit: Unit, sizes: ShapeAnalysis, editor: Editor) -> None:
    x, old, axes, dims = found.x, found.result, found.axes, sizes.dims[found.x]
    inner = [value for node in found.nodes for value in node.outputs if value is not old]
    expect(not is_named(inner, unit.spared), "part of it is named for FP32")
    operator, weights = _operator(found)
    anchor = old.producer()
    assert anchor is not None
    assert old.dtype is not None
    before, after = (Emitter(editor, anchor, [value]) for value in (x, old))
    order = [*(axis for axis in range(len(dims)) if axis not in axes), *axes]
    is_moved, kept = order != sorted(order), [0] * (len(dims) - len(axes))
    if x.dtype != old.dtype:
        x = before.cast(x, ir.DataType.FLOAT)
    x = before("Transpose", x, perm=order) if is_moved else x
    x = before.reshape(x, *kept, len(found.scale)) if axes[1:] else x
    (y,) = after.operator(operator, x, *(array.astype(np.float32) for array in weights))
    stand_for(y, [old])
    y = after("Reshape", y, [*kept, *(dims[axis] for axis in axes)]) if axes[1:] else y
    y = after("Transpose", y, perm=np.argsort(order).tolist()) if is_moved else y
    y = after.cast(y, old.dtype)
    y.shape, sizes.dims[y] = old.shape, dims
    editor.take_over(old, y)


def _operator(found: Spelling | Grouped) -> tuple[Norm | GroupNorm, list[Array]]:
    width = len(found.scale)
    if isinstance(found, Grouped):
        expect(slice_of(width, found.groups), "its groups have too many channels")
        operator = GroupNorm(found.groups, found.epsilon, constant_weights=True)
        return operator, [found.scale, found.bias]
    expect(width <= MAX_WIDTH, f"its rows are longer than {MAX_WIDTH:,}")
    has_scale, has_bias = bool(np.any(found.scale != 1)), bool(np.any(found.bias))
    norm = Norm(
        found.variance.epsilon,
        found.variance.centred,
        has_scale=has_scale,
        has_bias=has_bias,
        constant_weights=True,
    )
    return norm, [found.scale] * has_scale + [found.bias] * has_bias
