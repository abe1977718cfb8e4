"""Give each block to our operator, or spell it for TensorRT."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, MismatchError, expect, is_private, users
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.compiler.fusions.attention.blocks import (
    Block,
    is_attention,
    is_over_last_axis,
    own_dims,
    read_block,
)
from trtbuild.compiler.fusions.attention.kernel_masks import KernelMask
from trtbuild.compiler.fusions.attention.masks import MaskReader
from trtbuild.compiler.fusions.attention.offsets import Shared
from trtbuild.compiler.fusions.attention.operands import (
    Source,
    find_sources,
    merge_projections,
    without_repeats,
)
from trtbuild.compiler.fusions.attention.reshaping import Reshaper
from trtbuild.compiler.fusions.attention.stock import respell_block, respell_mask
from trtbuild.compiler.fusions.attention.views import View
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, describe, op, stand_for
from trtbuild.plugins.attention.attention import LARGEST_HEAD, TYPES, Attention
from trtbuild.shapes.intervals import Bounds
from trtbuild.shapes.ranges import Range

log = logging.getLogger(__name__)

_NOT_ASKED = "--plugins attention or --tune chooses ours"


def rewrite_attention(
    model: ir.Model,
    profile: Mapping[str, Range],
    *,
    fuses: bool,
    respells: bool,
    spared: Collection[str] = (),
) -> tuple[int, dict[str, str]]:
    """Return how many blocks our operator takes, and why it takes none of the others.

    With `respells`, those others are made ready for FP16 or BF16. No tensor of `spared` is merged
    with another.
    """
    found = [node for node in all_nodes(model.graph) if is_attention(node)]
    if not found or not (fuses or respells):
        return 0, dict.fromkeys(map(describe, found), _NOT_ASKED)
    simplify(model, profile)
    sizes, left, fused = Sizes(model, profile), {}, 0
    reader = MaskReader(model.graph, sizes, sizes.bounds(profile))
    editor, shared = Editor(model.graph), Shared(Reshaper(model.graph, sizes), reader.conditions)
    for node in [node for node in all_nodes(model.graph) if is_attention(node)]:
        block, why = None, _NOT_ASKED
        try:
            expect(node.graph is model.graph, "it is inside a subgraph")
            block = read_block(node, reader)
            if fuses:
                _check(block, reader.bounds)
                _replace(block, reader, editor, shared, spared)
                fused += 1
                continue
        except MismatchError as error:
            why = str(error) if fuses else why
        left[describe(node)] = why
        if not respells or node.graph is not model.graph:
            continue
        with contextlib.suppress(MismatchError):
            if block and block.inner:
                respell_block(node, block, editor, shared, spared)
                continue
        try:
            if op(node) == "Attention" or is_over_last_axis(node, sizes):
                respell_mask(node, reader, editor, shared)
        except MismatchError as error:
            log.info("the mask of %s keeps its spelling: %s", describe(node), error)
    prune(model)
    model.graph.sort()
    infer_types(model)
    return fused, left


def _check(block: Block, bounds: Bounds) -> None:
    q, k, v = (operand.dims for operand in block.operands)
    dtypes = {operand.value.dtype for operand in block.operands}
    is_typed = len(dtypes) == 1 and all(dtype and dtype.numpy().name in TYPES for dtype in dtypes)
    expect(is_typed, f"its q, k and v are not all one of {', '.join(TYPES)}")
    size = bounds(q[3])[1]
    expect(size <= LARGEST_HEAD, f"its head size is {size}, and our kernel takes {LARGEST_HEAD}")
    expect(bounds(q[3]) == bounds(v[3]), "its values have another head size than its queries")
    is_broadcast = bounds(q[0]) != bounds(k[0]) and bounds(k[0]) != (1, 1)
    is_broadcast |= bounds(k[0]) != bounds(v[0])
    is_broadcast |= bounds(k[1]) != bounds(v[1]) or bounds(k[1])[1] > bounds(q[1])[1]
    expect(not is_broadcast, "its q, k and v are broadcast against each other")


def _replace(
    block: Block,
    reader: MaskReader,
    editor: Editor,
    shared: Shared,
    spared: Collection[str],
) -> None:
    anchor, sizes, reshaper = block.result.value.producer(), reader.sizes, shared.reshaper
    assert anchor is not None
    emit = shared.emit = Emitter(editor, anchor)
    q, k, v = sources = find_sources(block.operands, sizes)
    if q.third is None:
        sources = [q, *without_repeats(k, v, sizes)]
    scale = block.scores.factor * math.prod(source.scale for source in sources)
    after, order = _destination(block, sizes)
    skipped = [*block.inner, *after, *(value for source in sources for value in source.skipped)]
    if q.third is not None:
        sources = [q]
    elif merged := merge_projections(sources, emit, spared):
        sources, skipped = [merged], skipped + merged.skipped
    reshaper.begin(anchor, skipped)
    inputs = [_as_laid_out(source, emit, reshaper) for source in sources]
    attributes, masks = KernelMask(block, reader, shared).emit()
    layout = ",".join(source.layout.replace("d", "") + "d" for source in sources)
    operator = Attention(scale, layout, zero_empty_rows=block.zero_empty_rows, **attributes)
    (result,) = emit.operator(operator, *inputs, *masks)
    stand_for(result, after[:1])

    batch, heads, rows, size = block.result.dims
    dims = [batch, rows, heads * size]
    wanted = sizes.dims.get(after[-1], dims if block.result.form == "joined" else block.result.dims)
    if order != "bshd":
        split = reshaper.reshape(emit, result, dims, (batch, rows, heads, size))
        result = emit("Transpose", split, perm=["bshd".index(letter) for letter in order])
        dims = [block.result.dims["bhsd".index(letter)] for letter in order]
    result = reshaper.reshape(emit, result, dims, wanted)
    result.type, sizes.dims[result] = after[-1].type, tuple(wanted)
    reshaper.release(editor, skipped)
    editor.replace(after[-1], result)


def _as_laid_out(source: Source, emit: Emitter, reshaper: Reshaper) -> ir.Value:
    value = reshaper.reshape(emit, source.value, reshaper.dims.get(source.value, ()), source.dims)
    if source.layout.endswith("d"):
        return value
    order = sorted(range(len(source.layout)), key=lambda axis: source.layout[axis] == "d")
    return emit.standing_for([value])("Transpose", value, perm=order)


def _destination(block: Block, sizes: Sizes) -> tuple[list[ir.Value], str]:
    """The block's result and the views of it that follow, and the order of axes in the last."""
    chain, letters = [block.result.value], "bshd" if block.result.form == "joined" else "bhsd"
    while is_private(chain[-1]) and op(user := users(chain[-1])[0]) in VIEWS:
        if user.inputs[0] is not chain[-1] or user.graph is not chain[0].graph:
            break
        chain.append(user.outputs[0])
    sizes.dims |= {value: own_dims(block, sizes, value) for value in chain if value in sizes.dims}
    for end in range(len(chain), 1, -1):
        try:
            expect(chain[end - 1] in sizes.dims, "its shapes are not known")
            view = View(sizes.dims[chain[end - 1]])
            for index in range(end - 1, 0, -1):  # Backwards, so that the last one is the source.
                _undo(view, chain[index], sizes)
            view.reshape([block.result.dims["bhsd".index(letter)] for letter in letters])
            order = view.layout(letters)
        except MismatchError:
            continue
        real = [a for a, dim in zip("bhsd", block.result.dims, strict=True) if dim != 1]
        is_same = [a for a in order if a in real] == [a for a in "bshd" if a in real]
        return chain[:end], "bshd" if is_same else order
    return chain[:1], letters


def _undo(view: View, result: ir.Value, sizes: Sizes) -> None:
    node = result.producer()
    x = node and sizes.operands(node)
    if not x:
        raise MismatchError("its shapes are not known")
    if op(node) == "Transpose":
        order = list(x.attribute("perm", range(len(x.dims[0]))[::-1]))
        view.transpose([order.index(axis) for axis in range(len(order))])
    else:
        view.reshape(x.dims[0])
