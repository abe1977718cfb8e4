"""Replace each block, from its projections to the reshape after it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.graph.attention.blocks import (
    Block,
    Operand,
    Term,
    is_attention,
    is_private,
    read_block,
    users,
)
from trtbuild.graph.attention.masks import emit_mask, find_causal
from trtbuild.graph.attention.operands import Source, find_sources, merge_projections
from trtbuild.graph.attention.views import View
from trtbuild.graph.fusions.matching import VIEWS, MismatchError, expect
from trtbuild.graph.fusions.reshaping import Reshaper
from trtbuild.graph.normalise import prune
from trtbuild.graph.simplify import simplify
from trtbuild.graph.sizes import Sizes
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, describe, op, stand_for
from trtbuild.plugins.attention.attention import LARGEST_HEAD, TYPES, Attention
from trtbuild.shapes.intervals import Bounds
from trtbuild.shapes.ranges import Range
from trtbuild.shapes.symbolic import Size

_NOT_ASKED = "left to TensorRT's own attention; --plugins attention or --tune chooses ours"


def fuse_attention(
    model: ir.Model, profile: Mapping[str, Range], is_wanted: bool
) -> tuple[int, dict[str, str]]:
    """How many blocks are fused, and why each of the others is not."""
    found = [node for node in all_nodes(model.graph) if is_attention(node)]
    if not found or not is_wanted:
        return 0, dict.fromkeys(map(describe, found), _NOT_ASKED)
    sizes, blocks, left = simplify(model, profile), {}, {}
    for node in filter(is_attention, all_nodes(model.graph)):
        try:
            expect(node.graph is model.graph, "it is inside a subgraph")
            blocks[node] = read_block(node, sizes)
        except MismatchError as error:
            left[describe(node)] = str(error)
    find_causal(model, list(blocks.values()), profile)
    editor, reshaper, fused = Editor(model.graph), Reshaper(model.graph, sizes), 0
    readers: dict[ir.Value, list[Operand | Term]] = {}
    for block in blocks.values():
        for given in list[Operand | Term]([*block.operands, *block.terms]):
            readers.setdefault(given.value, []).append(given)
    for node in blocks:  # In order, so the values that a block reads are already the new ones.
        try:
            _check(blocks[node], sizes.bounds(profile))
            old, new = _replace(blocks[node], editor, sizes, reshaper)
        except MismatchError as error:
            left[describe(node)] = str(error)
            continue
        fused += 1
        for reader in readers.get(old, ()):
            reader.value = new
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
    is_broadcast = not bounds(q[0]) == bounds(k[0]) == bounds(v[0])
    is_broadcast |= bounds(k[1]) != bounds(v[1]) or bounds(k[1])[1] > bounds(q[1])[1]
    expect(not is_broadcast, "its q, k and v are broadcast against each other")


def _replace(
    block: Block, editor: Editor, sizes: Sizes, reshaper: Reshaper
) -> tuple[ir.Value, ir.Value]:
    anchor = block.result.value.producer()
    assert anchor is not None
    emit, sources = Emitter(editor, anchor), find_sources(block.operands, sizes)
    scale = block.scale * math.prod(source.scale for source in sources)
    after, order = _destination(block, sizes)
    skipped = [*block.inner, *after, *(value for source in sources for value in source.skipped)]
    if sources[0].third is not None:
        sources = sources[:1]
    elif merged := merge_projections(sources, emit):
        sources, skipped = [merged], skipped + merged.skipped
    reshaper.begin(anchor, skipped)
    inputs = [_as_laid_out(source, emit, reshaper) for source in sources]
    mask, masks = emit_mask(block, emit, reshaper)
    layout = ",".join(source.layout.replace("d", "") + "d" for source in sources)
    operator = Attention(scale, layout, mask, block.causal, block.zero_empty_rows)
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
    reshaper.release(emit, skipped)
    sizes.dims[result] = tuple(wanted)
    editor.replace(after[-1], result)
    return after[-1], result


def _as_laid_out(source: Source, emit: Emitter, reshaper: Reshaper) -> ir.Value:
    value = reshaper.reshape(emit, source.value, reshaper.dims.get(source.value, ()), source.dims)
    if source.layout.endswith("d"):
        return value
    order = sorted(range(len(source.layout)), key=lambda axis: source.layout[axis] == "d")
    return emit("Transpose", value, perm=order)


def _destination(block: Block, sizes: Sizes) -> tuple[list[ir.Value], str]:
    """The block's result and the views of it that follow, and the order of axes in the last."""
    chain, letters = [block.result.value], "bshd" if block.result.form == "joined" else "bhsd"
    while is_private(chain[-1]) and op(user := users(chain[-1])[0]) in VIEWS:
        if user.inputs[0] is not chain[-1] or user.graph is not chain[0].graph:
            break
        chain.append(user.outputs[0])
    # The mask's dims are broadcast into the result's, though they cannot make it larger.
    own = zip(
        sizes.dims.get(chain[0], ())[::-1], sizes.dims[block.operands[0].value][::-1], strict=False
    )
    same: dict[Size, Size] = {theirs: ours for theirs, ours in own if not isinstance(theirs, int)}
    for value in filter(sizes.dims.__contains__, chain):
        sizes.dims[value] = tuple(same.get(dim, dim) for dim in sizes.dims[value])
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
