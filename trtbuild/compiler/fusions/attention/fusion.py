"""Give each block to our operator, or spell it for TensorRT."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import VIEWS, NoMatchError, expect, is_private, users
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.fusions.attention.blocks import (
    Block,
    is_attention,
    is_over_last_axis,
    own_dims,
    read_block,
)
from trtbuild.compiler.fusions.attention.head_scales import move_head_scales
from trtbuild.compiler.fusions.attention.inputs import KernelInputs
from trtbuild.compiler.fusions.attention.kernel_masks import KernelMask
from trtbuild.compiler.fusions.attention.masks import MaskReader
from trtbuild.compiler.fusions.attention.offsets import Shared
from trtbuild.compiler.fusions.attention.reshaping import Reshaper
from trtbuild.compiler.fusions.attention.stock import respell_block, respell_mask
from trtbuild.compiler.fusions.attention.views import View
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, compiler_pass, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, describe, op, stand_for
from trtbuild.plugins.attention.attention import LARGEST_HEAD, TYPES, Attention
from trtbuild.shapes.intervals import Bounds

log = logging.getLogger(__name__)


def _blocks(unit: Unit) -> list[ir.Node]:
    return [node for node in all_nodes(unit.model.graph) if is_attention(node)]


def _is_rewritten(unit: Unit) -> bool:
    """Return whether either of these passes may change the graph."""
    is_wanted = unit.precision.is_reduced or unit.policy.prefers("attention")
    return is_wanted and "attention" not in unit.decisions.dropped and bool(_blocks(unit))


simplify_attention = replace(simplify, when=_is_rewritten, opset=11)  # Its Slice takes inputs.


@compiler_pass(when=_is_rewritten, rewrite="attention")
def scale_queries(unit: Unit) -> None:
    move_head_scales(unit)


def _tools(unit: Unit) -> tuple[MaskReader, Editor, Shared]:
    graph, sizes = unit.model.graph, shapes_of(unit.model, unit.profile)
    reader = MaskReader(graph, sizes, sizes.bounds(unit.profile))
    return reader, Editor(graph), Shared(Reshaper(graph, sizes), reader.conditions)


@fusion("attention", when=_blocks)
def fuse_attention(unit: Unit) -> Iterator[Region]:
    tools = functools.cache(lambda: _tools(unit))

    def swap(node: ir.Node) -> None:
        expect(node.graph is unit.model.graph, "it is inside a subgraph")
        block = read_block(node, reader := tools()[0])
        _check(block, reader.bounds)
        _replace(block, *tools(), unit.spared)

    # TensorRT's kernel starts about 4 µs slower, and loses 0.5 µs on each million scores.
    savings = {n: 4 + estimate.elements(unit, n.outputs[0]) * 5e-7 for n in _blocks(unit)}
    for node, saves in savings.items():
        is_faster = estimate.repays(unit, [node], saves)
        yield Region(node, functools.partial(swap, node), faster=is_faster)
    prune(unit.model)
    unit.model.graph.sort()


@compiler_pass(when=lambda unit: unit.precision.is_reduced and _blocks(unit), rewrite="attention")
def respell_attention(unit: Unit) -> None:
    """Spell each block that is left to TensorRT as TensorRT fuses it, with no need of FP32."""
    reader, editor, shared = _tools(unit)
    for node in [*filter(is_attention, unit.model.graph)]:
        with contextlib.suppress(NoMatchError):
            if (block := read_block(node, reader)).inner:
                respell_block(node, block, editor, shared, unit.spared)
                continue
        try:
            if op(node) == "Attention" or is_over_last_axis(node, reader.sizes):
                respell_mask(node, reader, editor, shared)
        except NoMatchError as error:
            log.info("the mask of %s keeps its spelling: %s", describe(node), error)
    prune(unit.model)
    unit.model.graph.sort()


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
    block: Block, reader: MaskReader, editor: Editor, shared: Shared, spared: Collection[str]
) -> None:
    anchor, sizes, reshaper = block.result.value.producer(), reader.sizes, shared.reshaper
    assert anchor is not None
    emit = shared.emit = Emitter(editor, anchor)
    after, order = _destination(block, sizes)
    reshaper.begin(anchor, [*block.inner, *after])
    given = KernelInputs(anchor, shared, spared)
    inputs, layout, runs = given.emit(block.operands)
    attributes, masks = KernelMask(block, reader, shared).emit()
    scale, zero_empty_rows = block.scores.factor * given.scale, block.zero_empty_rows
    operator = Attention(scale, layout, zero_empty_rows=zero_empty_rows, heads=runs, **attributes)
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
    reshaper.release(editor, [*block.inner, *after, *given.skipped])
    for old, new in given.replaced.items():
        new.type, sizes.dims[new] = old.type, sizes.dims[old]
        editor.replace(old, new)
    editor.replace(after[-1], result)


def _destination(block: Block, sizes: ShapeAnalysis) -> tuple[list[ir.Value], str]:
    """Return the block's result with the views after it, and the last one's order of axes."""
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
        except NoMatchError:
            continue
        real = [a for a, dim in zip("bhsd", block.result.dims, strict=True) if dim != 1]
        is_same = [a for a in order if a in real] == [a for a in "bshd" if a in real]
        return chain[:end], "bshd" if is_same else order
    return chain[:1], letters


def _undo(view: View, result: ir.Value, sizes: ShapeAnalysis) -> None:
    node = result.producer()
    x = node and sizes.operands(node)
    if not x:
        raise NoMatchError("its shapes are not known")
    if op(node) == "Transpose":
        order = list(x.attribute("perm", range(len(x.dims[0]))[::-1]))
        view.transpose([order.index(axis) for axis in range(len(order))])
    else:
        view.reshape(x.dims[0])
