"""The tensors on which the error of quantising is measured."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from trtbuild.model.dependence import is_random, reads_contents, selects
from trtbuild.model.structure import all_nodes, ancestors, reads


def _is_float(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype is not None and value.dtype.is_floating_point()


def judged_tensors(graph: ir.Graph, quantised: Iterable[ir.Value]) -> list[ir.Value]:
    """Return the last floats on the way from those tensors to each output.

    The way ends before a selection, since any rounding reorders near ties, and before noise.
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

    ends = (ancestors(graph.outputs, is_passed) & moved) - beyond
    return [value for node in graph for value in node.outputs if value in ends and _is_float(value)]
