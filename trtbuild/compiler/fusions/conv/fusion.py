"""Put our convolutions in, and grow a channels-last region from each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv.convolutions import CanRun, fuse_convolution, fuse_long_product
from trtbuild.compiler.fusions.conv.layouts import TO_FIRST, Layouts
from trtbuild.compiler.fusions.conv.propagation import carry
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, op
from trtbuild.options.build import BuildOptions
from trtbuild.plugins import FUSIONS, headers
from trtbuild.plugins.conv import tiling


def _is_fused(unit: Unit) -> bool:
    """Return whether some convolution may become ours."""
    is_suited = unit.precision.has_convolution or unit.options.is_exact
    return is_suited and unit.policy.prefers("conv") and unit.has("Conv")


simplify_convolutions = replace(simplify, when=_is_fused, opset=11)


@fusion("conv", when=lambda unit: unit.has("Conv"))
def fuse_convolutions(unit: Unit) -> Iterator[Region]:
    """Yield each convolution of a downcast graph, and carry NHWC through what lies between."""
    graph, dtype = unit.model.graph, ir.DataType.from_numpy(np.dtype(unit.precision.dtype))
    if not _is_fused(unit):
        refuse = functools.partial(expect, False, "ours runs in FP16, or in FP32 with --no-tf32")
        yield from (Region(n, refuse, faster=False) for n in all_nodes(graph) if op(n) == "Conv")
        return
    sizes, editor, can_run = unit.shapes, Editor(graph), _runs_here(unit.options)
    layouts, taken = Layouts(sizes.dims), set[ir.Node]()

    def swap(node: ir.Node, x: Operands | None) -> None:
        expect(node.graph is graph, "it is inside a subgraph")
        if not x or node.outputs[0] not in sizes.dims:
            raise NoMatchError("its shapes are not known")
        taken.update(fuse_convolution(x, Emitter(editor, node), layouts, dtype, can_run))

    for node in list(all_nodes(graph)):
        x = sizes.operands(node) if node.graph is graph else None
        if op(node) == "Conv":
            yield Region(node, functools.partial(swap, node, x), faster=False)
        elif x and op(node) == "Gemm" and dtype == ir.DataType.FLOAT:
            fuse_long_product(x, Emitter(editor, node))
        elif x and node not in taken and any(value in layouts.made for value in node.inputs):
            with contextlib.suppress(NoMatchError):
                ranks = {len(sizes.dims.get(value, ())) for value in node.outputs}
                expect(ranks == {4}, "its result is not an image")
                layouts.made.update(
                    zip(node.outputs, carry(x, Emitter(editor, node), layouts), strict=True)
                )
    for value in layouts.made:
        maker = value.producer()
        assert maker is not None
        _read_shapes_from_nhwc(value, layouts, editor)
        layouts.leave(Emitter(editor, maker), value)
    prune(unit.model)
    unit.report.layout_changes = sum(bool(v.uses()) or v.is_graph_output() for v in layouts.changes)


def _read_shapes_from_nhwc(value: ir.Value, layouts: Layouts, editor: Editor) -> None:
    for user in value.consumers():
        if op(user) == "Shape" and user.graph is editor.graph:
            span = slice(user.attributes.get_int("start", 0), user.attributes.get_int("end"))
            if axes := TO_FIRST[span]:
                emit = Emitter(editor, user)
                editor.replace(
                    user.outputs[0], emit("Gather", emit("Shape", layouts.made[value]), axes)
                )


def _runs_here(options: BuildOptions) -> CanRun:
    """Return a test that, under `--plugins all` without CUTLASS, refuses what needs it."""
    if options.families() != frozenset(FUSIONS) or headers.has_cutlass():
        return lambda conv, filters: True
    gpu = find_gpu(options.device)
    is_hopper = gpu is not None and gpu.capability == (9, 0) and not options.targets
    return lambda conv, filters: (
        tiling.is_stem(conv, filters) or (is_hopper and tiling.suits_hopper(conv, filters))
    )
