"""Spell the attention that is left to TensorRT so that it is fused, and needs no FP32."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of, is_private
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Dims
from trtbuild.compiler.fusions.attention.blocks import Block, guard_after, own_dims
from trtbuild.compiler.fusions.attention.masks import Logits, MaskReader, every_test, hiding_levels
from trtbuild.compiler.fusions.attention.offsets import Offsets, Place, Shared
from trtbuild.compiler.fusions.attention.operands import (
    Source,
    find_sources,
    is_biased,
    merge_projections,
)
from trtbuild.compiler.fusions.attention.reshaping import Reshaper
from trtbuild.compiler.precision.marks import hiding
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import input_at, is_named, label, op
from trtbuild.plugins.attention.attention import SWALLOWS
from trtbuild.shapes.symbolic import Expr, Size

_LOWEST = np.finfo(np.float32).min


def respell_block(
    node: ir.Node, block: Block, editor: Editor, shared: Shared, spared: Collection[str]
) -> None:
    """Write the block around a Softmax again, on tensors of rank 4 with nothing between its nodes.

    Projections with a bias become one product, and one kernel splits it. TensorRT would otherwise
    add each bias, and scale the keys, in kernels of their own. Projections with no bias stay
    apart, since its attention then reads them where they are.
    """
    anchor, reshaper = block.result.value.producer(), shared.reshaper
    assert anchor is not None
    emit = shared.emit = Emitter(editor, anchor)
    sources = find_sources(block.operands, reshaper.sizes)
    skipped = [*block.inner, block.result.value, *(v for x in sources for v in x.skipped)]
    expect(all(value.dtype == ir.DataType.FLOAT for value in skipped), "it is not all in FP32")
    expect(not is_named(skipped, spared), "part of it must stay in FP32")
    packed = sources[0] if sources[0].third is not None else None
    if not packed and any(map(is_biased, sources)):
        packed = merge_projections(sources, emit, spared)
    skipped += packed.skipped if packed else []
    reshaper.begin(anchor, skipped)
    q, k, v = (
        _unpacked(packed, emit, reshaper)
        if packed
        else [_as_heads(source, "bhsd", emit, reshaper) for source in sources]
    )
    scale = sources[0].scale * sources[1].scale
    early = min(scale, 1)  # So the queries grow no larger than they were.
    q = q if early == 1 else emit.standing_for([q])("Mul", q, np.float32(early))
    k = emit.standing_for([k])("Transpose", k, perm=[0, 1, 3, 2])
    product = emit.standing_for(block.inner[:1])("MatMul", q, k)

    def place(value: ir.Value, scores: Dims) -> ir.Value:
        return value if value is product else shared.of_rank_four(block.result.dims, value, scores)

    scores = replace(block.scores, value=product, factor=block.scores.factor * scale / early)
    product.dtype, logits = ir.DataType.FLOAT, Logits((scores, *block.biases), block.logits.steps)
    total, emit = _masked(logits, node, place, shared), emit.standing_for(node.outputs)
    weights = emit("Softmax", total, axis=3)
    if softmax := weights.producer():  # Reports know the block by that name.
        softmax.name = label(node)
    if block.zero_empty_rows and _may_empty_a_row(logits):
        is_nan, emit = shared.emit("IsNaN", weights), emit.standing_for(block.inner[-1:])
        weights = emit("Where", is_nan, np.float32(0), weights)
    result = emit.standing_for([block.result.value])("MatMul", weights, v)
    wanted = own_dims(block, reshaper.sizes)
    result = reshaper.reshape(shared.emit, result, block.result.dims, wanted)
    result.dtype, reshaper.dims[result] = ir.DataType.FLOAT, wanted
    reshaper.release(editor, skipped)
    editor.replace(block.result.value, result)


def respell_mask(node: ir.Node, reader: MaskReader, editor: Editor, shared: Shared) -> None:
    """Rewrite only the mask, of ONNX's Attention node or of a Softmax over the last axis."""
    if op(node) == "Attention":
        return _respell_node(node, reader, editor, shared)
    dims, root = reader.sizes.dims, inputs_of(node)[0]
    while op(maker := root.producer()) in RESHAPES and maker and is_private(root):
        if dims.get(given := inputs_of(maker)[0], (0,))[-1:] != dims[root][-1:]:
            break
        root = given
    if not (maker and reader.is_large(root) and root.dtype == ir.DataType.FLOAT):
        return None
    expect(is_private(root), "its scores are used elsewhere too")
    logits = reader.read(root, dims[root])
    expect(_fills(logits, dims[root], reader), "its mask cannot be told from its scores")
    shared.emit = Emitter(editor, maker)
    editor.replace(root, _masked(logits, node, lambda value, scores: value, shared))
    if not _may_empty_a_row(logits) and (guard := guard_after(node.outputs[0])):
        editor.replace(guard.outputs[0], node.outputs[0])
    return None


def _masked(logits: Logits, softmax: ir.Node, place: Place, shared: Shared) -> ir.Value:
    """Emit the masked scores, with one Where for a mask of one level, and one for minus infinity.

    Any other is worked out in FP32, once for all blocks, less each row's largest offset.
    """
    step, offsets = logits.replacement, Offsets(shared, place)
    emit = shared.emit.standing_for(term.value for term in logits.terms)
    parts = [offsets.term(replace(term, tests=()) if step else term, emit) for term in logits.terms]
    total = functools.reduce(functools.partial(emit, "Add"), parts)
    if step:
        fill = hiding(emit.value(np.float32(_representable(step.level))))
        return emit("Where", offsets.holds(step.tests), total, fill)
    if not logits.steps:
        return total
    levels = hiding_levels(logits.steps)
    finite = set(levels.values()) - {-np.inf}
    if len(finite) == 1 and (level := finite.pop()) <= SWALLOWS:
        fill = hiding(emit.value(np.float32(_representable(level))))
        total = emit("Where", offsets.holds(every_test(logits.steps)), total, fill)
        held = {n: offsets.holds(s.tests) for n, s in enumerate(logits.steps) if s.tests}
        for active in (active for active, level in levels.items() if level == -np.inf):
            differs = (holds if n in active else shared("Not", holds) for n, holds in held.items())
            is_other = functools.reduce(functools.partial(shared, "Or"), differs)
            total = emit("Where", is_other, total, np.float32(-np.inf))
        return total
    peak = _peak(offset := offsets.offset(logits.steps), softmax, shared)
    total = emit("Where", _spares(peak, shared), total, np.float32(0))
    return emit("Add", total, _below_peak(offset, peak, shared))


def _spares(offset: ir.Value, shared: Shared) -> ir.Value:
    """Emit where anything is left of a score to which the offset is added."""
    return shared("Less", shared("Abs", offset), np.float32(-SWALLOWS))


def _may_empty_a_row(logits: Logits) -> bool:
    return step.level == -np.inf if (step := logits.replacement) else bool(logits.steps)


def _representable(level: float) -> float:
    """Return a power of two that BF16 holds, and that stays exact when scaled by log2(e)."""
    if not -np.inf < level <= SWALLOWS:
        return level
    return -(2.0 ** min(math.floor(math.log2(-level)), 120))


def _peak(offset: ir.Value, node: ir.Node, shared: Shared) -> ir.Value:
    if node.graph and node.graph.opset_imports[""] >= 18:
        return shared("ReduceMax", offset, [-1])
    return shared("ReduceMax", offset, axes=[-1])


def _below_peak(offset: ir.Value, peak: ir.Value, shared: Shared) -> ir.Value:
    """Emit the offset less its peak, so that each row has a 0 unless all is minus infinity."""
    return hiding(shared("Sub", offset, shared("Max", peak, _LOWEST)))


def _fills(logits: Logits, wanted: Dims, reader: MaskReader) -> bool:
    """Return whether the terms hold the scores, and all parts broadcast to the old shape."""

    def parts(size: Size) -> set[Size]:
        is_joint = isinstance(size, Expr) and size.op == "broadcast"
        return {p for arg in size.args for p in parts(arg)} if is_joint else {size} - {1}  # type: ignore[union-attr]

    dims = reader.sizes.dims
    shapes = [dims[value] for value, _ in logits.operands()]
    for axis, size in enumerate(wanted, -len(wanted)):
        if not parts(size) <= {p for own in shapes if -axis <= len(own) for p in parts(own[axis])}:
            return False
    is_ranked = all(dims[step.term.value] for step in logits.steps if step.term)
    return is_ranked and any(len(dims[term.value]) == len(wanted) for term in logits.terms)


def _respell_node(node: ir.Node, reader: MaskReader, editor: Editor, shared: Shared) -> None:
    """Respell an Attention node's mask. A row whose scores it swallows gets queries of 0."""
    q, mask, dims = inputs_of(node)[0], input_at(node, 3), reader.sizes.dims
    if not mask or mask.dtype != ir.DataType.FLOAT or not reader.is_large(mask):
        return
    is_plain = not any(v.uses() or v.is_graph_output() for v in node.outputs[3:])
    is_plain &= not input_at(node, 6) and not node.attributes.get_int("is_causal", 0)
    is_plain &= all(a.value == -1 for name, a in node.attributes.items() if "window" in name)
    expect(is_plain and q in dims and mask in dims, "it hides scores in further ways")
    is_joined = len(dims[q]) == 3
    expect(not is_joined or dims[mask][-3:-2] in ((), (1,)), "its mask differs between heads")
    shared.emit = Emitter(editor, node)
    peak = _peak(mask, node, shared)
    is_live = _spares(peak, shared)
    if is_joined and len(dims[mask]) == 4:
        is_live = shared("Squeeze", is_live, [1])
    node.replace_input_with(0, shared.emit.standing_for([q])("Where", is_live, q, np.float32(0)))
    node.replace_input_with(3, _below_peak(mask, peak, shared))


def _as_heads(source: Source, order: str, emit: Emitter, reshaper: Reshaper) -> ir.Value:
    value = reshaper.reshape(emit, source.value, reshaper.dims.get(source.value, ()), source.dims)
    if source.layout == order:
        return value
    return emit.standing_for([value])("Transpose", value, perm=[*map(source.layout.index, order)])


def _unpacked(source: Source, emit: Emitter, reshaper: Reshaper) -> list[ir.Value]:
    """Emit q, k and v as [B, H, S, D]."""
    named = dict(zip(source.layout, source.dims, strict=True))
    if "3h" not in source.layout or not isinstance(heads := named["h"], int):
        whole = _as_heads(source, "3bhsd", emit, reshaper)
        return [emit.standing_for([whole])("Gather", whole, third) for third in range(3)]
    layout = source.layout.replace("3", "")
    dims = [named[letter] * (3 if letter == "h" else 1) for letter in layout]
    whole = reshaper.reshape(emit, source.value, reshaper.dims.get(source.value, ()), dims)
    emit = emit.standing_for([whole])
    parts = [emit.slice(whole, layout.index("h"), n * heads, (n + 1) * heads) for n in range(3)]
    return [emit("Transpose", part, perm=[*map(layout.index, "bhsd")]) for part in parts]
