"""Move a scale for each head, as cosine attention has, from the scores to the queries."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private, users
from trtbuild.compiler.fusions.attention.blocks import scores_of
from trtbuild.compiler.unit import Unit
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, is_named, op
from trtbuild.shapes.feeds import Array

_WIDEST = 2.0**8
"""The ratio between two heads' scales, beyond which queries could underflow in FP16."""


def move_head_scales(unit: Unit) -> None:
    """Leave the largest on the scores, so that no query grows."""
    dims, editor = unit.shapes.dims, Editor(unit.model.graph)
    for scores in filter(None, map(scores_of, unit.nodes("Softmax"))):
        product = scores.producer()
        assert product is not None
        if op(product) != "MatMul" or not is_private(scores):
            continue
        q, scaled = inputs_of(product)[0], users(scores)[0]
        scales = _by_head(scaled, scores)
        if scales is None or is_named([scores, *scaled.outputs], unit.spared):
            continue
        own = dims.get(q, ())
        pairs = zip(scales.shape[::-1], own[::-1], strict=False)
        if scales.ndim > len(own) or any(size not in (1, dim) for size, dim in pairs):
            continue
        emit = Emitter(editor, product).standing_for([q])
        product.replace_input_with(0, emit("Mul", q, scales / scales.max()))
        scaled.replace_input_with(int(scaled.inputs[0] is scores), emit.value(scales.max()))


def _by_head(node: ir.Node, scores: ir.Value) -> Array | None:
    """Return the positive constants by which it multiplies whole matrices of scores."""
    if op(node) != "Mul" or node.graph is not scores.graph:
        return None
    scales = constant(node.inputs[int(node.inputs[0] is scores)])
    if scales is None or scales.size < 2 or scales.shape[-2:] != (1, 1):
        return None
    return scales if scales.max() <= _WIDEST * scales.min() < np.inf and scales.min() > 0 else None
