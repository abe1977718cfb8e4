"""The tensors on which the error of quantising is measured."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS
from trtbuild.model.dependence import is_random, reads_contents, selects
from trtbuild.model.structure import all_nodes, ancestors, op, reads

_MIXING = VIEWS | {"Cast", "Add", "Sub", "Mul", "Div", "Where", "Pad", "ScatterND"}
"""With one operand from the layers, these only move it, or set it among values of another scale."""


def _is_float(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype is not None and value.dtype.is_floating_point()


def judged_tensors(graph: ir.Graph, quantised: Iterable[ir.Value]) -> list[ir.Value]:
    """Return the last floats on the way from those tensors to each output.

    The way ends before a selection, since any rounding reorders near ties, and before noise.
    The parts that they are put together from count too, or boxes would hide the error of scores.
    """
    moved, beyond = set(quantised), set[ir.Value]()
    for node in graph:
        given, inside = reads(node), [*all_nodes([node])]
        is_moved = reads_contents(node) and not moved.isdisjoint(given)
        moved.update(node.outputs if is_moved else ())
        is_after = reads_contents(node) and not beyond.isdisjoint(given)
        if is_after or any(map(is_random, inside)) or (is_moved and any(map(selects, inside))):
            beyond.update(node.outputs)

    def is_passed(node: ir.Node) -> bool:
        is_measurable = beyond.isdisjoint(node.outputs) and all(map(_is_float, node.outputs))
        return reads_contents(node) and not is_measurable

    def is_mixing(node: ir.Node) -> bool:
        sources = moved.intersection(reads(node))
        return op(node) == "Concat" or (op(node) in _MIXING and len(sources) == 1)

    ends = (ancestors(graph.outputs, is_passed) & moved) - beyond
    parts = ancestors(ends, is_mixing) & moved
    ends |= {part for part in parts if op(part.producer()) not in VIEWS}
    return [value for node in graph for value in node.outputs if value in ends and _is_float(value)]
