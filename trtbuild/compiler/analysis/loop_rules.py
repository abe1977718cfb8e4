"""The dims in and after a Loop. Each axis of its state stays, grows by a fixed step, or is free."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import Dims, Partial
from trtbuild.model.dependence import SIZE_TYPES, is_counted, reads_contents, shape_operands
from trtbuild.model.structure import all_nodes, ancestors, subgraphs
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import LARGEST_DIM, maximum
from trtbuild.shapes.symbolic import Expr, Size, symbols

Steps = list[Size | None]
"""What an iteration adds to each axis of a state, or None where that is not fixed."""


class Analysis(Protocol):
    dims: dict[ir.Value, Dims]
    contents: dict[ir.Value, Array]
    origins: dict[Expr, ir.Value]
    limits: dict[Expr, tuple[Size, Size | None]]

    def symbol(self, value: ir.Value, index: int) -> Expr: ...

    def name_elements(self, value: ir.Value) -> list[Expr]: ...

    def walk(self, graph: ir.Graph) -> None: ...


def loop_dims(sizes: Analysis, node: ir.Node) -> list[Partial | None] | None:
    (body,) = subgraphs(node)
    if not all(value in sizes.dims for value in node.inputs[2:]):
        return None
    firsts, most = [sizes.dims[value] for value in node.inputs[2:] if value], _most(sizes, node)
    for value in body.inputs[:2]:
        sizes.dims[value] = (1,) * len(value.shape or ())
    (counter,) = sizes.name_elements(body.inputs[0])
    sizes.limits[counter] = 0, None if most is None else maximum(most - 1, 0)
    if (steps := _steps(sizes, body, firsts, counter)) is None:
        _forget(sizes, body)
        return None
    trips = most if is_counted(node) else None

    def last(value: ir.Value, axis: int, first: Size, step: Size | None) -> Size | None:
        if step == 0 or (step is not None and trips is not None):
            return first + step * (trips or 0)
        high = None if step is None or most is None else first + step * most
        sizes.limits[sizes.symbol(value, axis)] = 0 if step is None else first, high
        return None

    found: list[Partial | None] = [
        [last(value, axis, *pair) for axis, pair in enumerate(zip(first, own, strict=True))]
        for value, first, own in zip(node.outputs, firsts, steps, strict=False)
    ]
    for value, row in zip(
        node.outputs[len(firsts) :], body.outputs[1 + len(firsts) :], strict=True
    ):
        if trips is None:
            trips = sizes.symbol(value, 0)
            sizes.limits[trips] = 0, most
        dims = [None if _is_inside(sizes, dim, body) else dim for dim in sizes.dims.get(row, ())]
        found.append([trips, *dims] if row in sizes.dims else None)
    return found


def _most(sizes: Analysis, node: ir.Node) -> Size | None:
    """Return its trip count, unless that is the huge one that exporters give a while loop."""
    given = sizes.contents.get(node.inputs[0]) if node.inputs[0] else None
    if given is None or (isinstance(given.item(), int) and given.item() >= LARGEST_DIM):
        return None
    return maximum(given.item(), 0)


def _steps(
    sizes: Analysis, body: ir.Graph, firsts: Sequence[Dims], counter: Expr
) -> list[Steps] | None:
    """Walk the body, and return each state's steps, or None if a rank is not fixed.

    Axes are taken to stay, and are set free as they turn out not to, which proves the rest.
    """
    states, ends = body.inputs[2:], body.outputs[1 : 1 + len(firsts)]

    sizing = ancestors((v for n in all_nodes(body) for v in shape_operands(n)), reads_contents)

    def walk(shapes: Sequence[Dims]) -> bool:
        _forget(sizes, body)
        sizes.dims.update(zip(states, shapes, strict=True))
        for state in (state for state in states if state.dtype in SIZE_TYPES and state in sizing):
            sizes.name_elements(state)
        sizes.walk(body)
        pairs = zip(shapes, ends, strict=True)
        return all(end in sizes.dims and len(sizes.dims[end]) == len(dims) for dims, end in pairs)

    def changes(state: ir.Value, end: ir.Value) -> list[Size]:
        return [new - old for old, new in zip(sizes.dims[state], sizes.dims[end], strict=True)]

    shapes, before = [*firsts], None
    while shapes != before:
        if not walk(before := shapes):
            return None
        shapes = [
            tuple(
                sizes.dims[state][axis] if change == 0 else sizes.symbol(state, axis)
                for axis, change in enumerate(changes(state, end))
            )
            for state, end in zip(states, ends, strict=True)
        ]
    steps = [
        [c if maximum(c, 0) == c and not _is_inside(sizes, c, body) else None for c in own]
        for own in map(changes, states, ends)
    ]
    grown = [
        tuple(d if s is None else f + s * counter for d, f, s in zip(*axes, strict=True))
        for axes in zip(shapes, firsts, steps, strict=True)
    ]
    return steps if grown == shapes or walk(grown) else None


def _is_inside(sizes: Analysis, size: Size, body: ir.Graph) -> bool:
    inside = {body, *body.subgraphs()}
    return any(sizes.origins[symbol].graph in inside for symbol in symbols([size]))


def _forget(sizes: Analysis, body: ir.Graph) -> None:
    for value in (*body.inputs[2:], *(v for node in all_nodes(body) for v in node.outputs)):
        sizes.dims.pop(value, None)
        sizes.contents.pop(value, None)
