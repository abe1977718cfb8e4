"""The Ifs and Loops that the host steers, and their bodies as models with profiles."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtbuild.compiler.analysis.relations import corners_that_run
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import declared
from trtbuild.model.bodies import bodies, body_model, can_open, holds_work
from trtbuild.model.dependence import analyse, is_counted
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, is_named, name_of, op
from trtbuild.shapes.ranges import Ranges, Span
from trtbuild.shapes.symbolic import SYMBOLS, Expr, Size, symbols


def must_open(node: ir.Node, sizes: ShapeAnalysis, on_host: Collection[str] = ()) -> bool:
    """Return whether it is an If or a Loop that TensorRT would do wrongly, slowly or not at all."""
    if not can_open(node):
        return False
    inside = [inner for graph in bodies(node) for inner in all_nodes(graph)]
    if any(operator_of(inner) or is_named(inner.outputs, on_host) for inner in inside):
        return True
    values = [*node.outputs, *(value for inner in inside for value in inner.outputs)]
    if not all(value in sizes.dims for value in values if value.name):
        return holds_work(node) or op(node) == "If"
    origins = (sizes.origins[s] for s in symbols(d for v in values for d in sizes.dims.get(v, ())))
    own = {*values, *bodies(node)[0].inputs}
    return not own.isdisjoint(origins) or (
        holds_work(node) and (op(node) == "If" or not is_counted(node))
    )


@dataclass(frozen=True)
class OpenBody:
    model: ir.Model
    given: dict[str, ir.Value]
    """What each of its inputs stands for, in the outer graph."""
    own_inputs: list[ir.Value]
    results: list[str]
    sizes: ShapeAnalysis
    """Of the outer graph."""
    assumed: dict[Expr, Span]
    """What the condition settles, in a branch."""

    @property
    def captured(self) -> list[ir.Value]:
        return list(self.given.values())[len(self.own_inputs) :]

    def sizes_read(self) -> list[Size]:
        sizes, shape_inputs = self.sizes, analyse(self.model.graph).shape_inputs
        held = [sizes.contents.get(self.given[name], ()) for name in shape_inputs]
        dims = [dim for value in self.given.values() for dim in sizes.dims.get(value, ())]
        return [*dims, *(number for array in held for number in boxed(array).flat)]

    def profile(self, ranges: CutRanges) -> Ranges:
        ranges, profile = ranges.choosing(self.assumed), {}
        shape_inputs = analyse(self.model.graph).shape_inputs
        for name, value in self.given.items():
            values = ranges.of_contents(value) if name in shape_inputs else None
            profile[name] = replace(ranges.of(value), values=values)
        return corners_that_run(self.model, profile)


def typed_body(
    model: ir.Model, graph: ir.Graph, sizes: ShapeAnalysis
) -> tuple[ir.Model, dict[str, ir.Value]]:
    """Return a body as a model with its inputs' dims, and the shape arithmetic that it reads."""

    def is_copied(node: ir.Node) -> bool:
        return all(value in sizes.contents and value not in sizes.fetched for value in node.outputs)

    body, given = body_model(model, graph, is_copied)
    for value in body.graph.inputs:
        dims = sizes.dims.get(given[name_of(value)])
        value.shape = None if dims is None else declared(dims)
    return body, given


def open_bodies(model: ir.Model, node: ir.Node, sizes: ShapeAnalysis) -> list[OpenBody]:
    found = []
    for number, graph in enumerate(bodies(node)):
        body, given = typed_body(model, graph, sizes)
        outputs = body.graph.outputs
        for inner, outer in zip(outputs, node.outputs, strict=True) if op(node) == "If" else ():
            inner.name = outer.name or inner.name  # It then writes the result in its place.
        results = [*map(name_of, outputs)]
        if op(node) == "Loop" and is_counted(node):
            results[0] = ""
            outputs.pop(0)
            prune(body)
        condition = sizes.contents.get(node.inputs[0]) if op(node) == "If" else None  # type: ignore[arg-type]
        assumed = {} if condition is None else _assumed(condition.item(), is_true=not number)
        found.append(OpenBody(body, given, [*graph.inputs], results, sizes, assumed))
    return found


def _assumed(condition: Size, *, is_true: bool) -> dict[Expr, Span]:
    """Return the size that a branch is only taken at, if its condition says so."""
    test = condition if is_true else 1 - condition
    match (test.op, *test.args) if isinstance(test, Expr) else ():
        case "equal", Expr() as symbol, int(size) if symbol.op in SYMBOLS:
            return {symbol: Span(size, size, size)}
    return {}
