"""Put our convolutions in, and grow a channels-last region from each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv import convolutions, costs, squeezing
from trtbuild.compiler.fusions.conv.layouts import Layouts
from trtbuild.compiler.fusions.conv.propagation import carry, is_packed
from trtbuild.compiler.fusions.conv.resizing import carry_resize
from trtbuild.compiler.fusions.conv.strided import drop_strided_copies
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.passes.simplify import simplify
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, op

_KINDS = ("Conv", "ConvTranspose")
_WINDOWED = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
_LONG = 1 << 15
_QUANTISED = "trtbuild.TrtbuildQuantisedConv"


def _is_fused(unit: Unit) -> bool:
    """Return whether some convolution may become ours."""
    is_suited = unit.precision.is_reduced or unit.options.is_exact
    return is_suited and unit.policy.prefers("conv") and unit.has(*_KINDS)


def _simplify(unit: Unit) -> None:
    simplify.run(unit)
    drop_strided_copies(unit)


simplify_convolutions = replace(simplify, run=_simplify, when=_is_fused, opset=11)


def _refused(node: ir.Node, why: str) -> Region:
    return Region(node, functools.partial(expect, False, why), faster=False)


@fusion("conv", when=lambda unit: unit.has(*_KINDS, _QUANTISED))
def fuse_convolutions(unit: Unit) -> Iterator[Region]:
    """Yield each convolution of a downcast graph, and carry NHWC through what lies between."""
    nodes = list(all_nodes(unit.model.graph))
    if not _is_fused(unit) and not unit.has(_QUANTISED):
        why = "ours runs in FP16 or BF16, or in FP32 with --no-tf32"
        yield from (_refused(node, why) for node in nodes if op(node) in _KINDS)
        return
    walk = _Walk(unit)
    for node in nodes:
        yield from walk.visit(node)
    walk.layouts.leave(walk.editor)
    prune(unit.model)
    unit.model.graph.sort()  # A Shape may now measure what a later kernel makes.
    changes = walk.layouts.changes
    unit.report.layout_changes = sum(bool(v.uses()) or v.is_graph_output() for v in changes)


class _Walk:
    """One way through the graph in order, which leaves the old nodes in place until the end."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.sizes, self.editor = unit, unit.shapes, Editor(unit.model.graph)
        self.layouts = Layouts(dict(self.sizes.dims), self.sizes.bounds(unit.profile))
        self.dtype = ir.DataType.from_numpy(np.dtype(unit.precision.dtype))
        self.taken, self.seen = set[ir.Node](), list[ir.Node]()
        ends = (
            value
            for n in unit.nodes(*_KINDS, "ReduceMax")
            for value in (inputs_of(n)[0], *n.outputs)
        )
        self.elements = {value: estimate.elements(unit, value) for value in ends}

    def visit(self, node: ir.Node) -> Iterator[Region]:
        layouts, emit = self.layouts, Emitter(self.editor, node)
        is_outer = node.graph is self.editor.graph
        x = self.sizes.operands(node) if is_outer and node.outputs[0] in layouts.dims else None
        if node in self.taken:
            return
        if op(node) in _KINDS:
            self.seen.append(node)
            why = "its shapes are not known" if is_outer else "it is inside a subgraph"
            yield self._convolution(x, emit) if x else _refused(node, why)
        elif x and op(node) == "Gemm" and self.dtype == ir.DataType.FLOAT:
            convolutions.fuse_long_product(x, emit)
        elif x and op(node) == "ReduceMax" and self._is_long_maximum(x):
            squeezing.pool_everything(x, emit, layouts)
        elif x and not layouts.adopt(node) and self._belongs(x):
            with contextlib.suppress(NoMatchError):
                yield from self._carry(x, emit)

    def _is_long_maximum(self, x: Operands) -> bool:
        is_long = self.elements[inputs_of(x.node)[0]] >= _LONG
        return (
            is_long and self.unit.is_bundle and bool(self.taken) and squeezing.is_overall_maximum(x)
        )

    def _belongs(self, x: Operands) -> bool:
        """Return whether it reads NHWC, or else would be a plan of its own among our kernels."""
        if not self.layouts.made.keys().isdisjoint(x.node.inputs):
            return True
        is_suited = op(x.node) in _WINDOWED and is_packed(x, 0)
        return is_suited and bool(self.seen) and self.taken.issuperset(self.seen)

    def _carry(self, x: Operands, emit: Emitter) -> Iterator[Region]:
        node, layouts = x.node, self.layouts
        if mode := squeezing.global_mode(x):
            if mode == "mean" and (region := self._excitation(node, emit)):
                yield region
            if node not in self.taken:
                squeezing.pool_globally(x, mode, emit, layouts)
        elif op(node) == "Resize":
            self.taken.update(carry_resize(x, emit, layouts))
        elif not layouts.split_channels(emit, node):
            layouts.made.update(zip(node.outputs, carry(x, emit, layouts), strict=True))

    def _convolution(self, x: Operands, emit: Emitter) -> Region:
        try:
            layer = convolutions.match_convolution(x, self.layouts, self.dtype)
        except NoMatchError as why:
            return _refused(x.node, str(why))
        given, made = self.elements[inputs_of(x.node)[0]], self.elements[x.node.outputs[0]]
        fuse = functools.partial(convolutions.fuse_convolution, layer, emit, self.layouts)
        return self._region(
            x.node, layer.nodes, fuse, costs.saving(layer, self.layouts, given, made)
        )

    def _excitation(self, pool: ir.Node, emit: Emitter) -> Region | None:
        try:
            found = squeezing.match_excitation(pool, self.layouts)
        except NoMatchError:
            return None
        fuse = functools.partial(squeezing.fuse_excitation, found, emit, self.layouts)
        return self._region(pool, found.nodes, fuse, costs.EXCITATION)

    def _region(
        self, node: ir.Node, nodes: list[ir.Node], fuse: Callable[[], None], saves: float
    ) -> Region:
        def swap() -> None:
            fuse()
            self.taken.update(nodes)

        return Region(node, swap, faster=estimate.repays(self.unit, nodes, saves))
