"""The changes of shape that a bundle makes with no plan, no launch and no copy."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.segments import Kind
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.dependence import reads_contents
from trtbuild.model.structure import name_of, op, reads
from trtbuild.plugins.elementwise.view import View
from trtbuild.plugins.spec import DOMAIN


def is_view(node: ir.Node, sizes: ShapeAnalysis) -> bool:
    """Return whether it changes only the shape, to one that the host knows beforehand."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    is_idle_cast = op(node) == "Cast" and x is not None and x.dtype == y.dtype
    if not (op(node) in RESHAPES or is_idle_cast) or x not in sizes.dims or y not in sizes.dims:
        return False
    is_known = sizes.inner_symbols(sizes.dims[y]) <= sizes.inner_symbols(sizes.dims[x])
    return is_known and y.dtype not in (None, ir.DataType.STRING)


def free_views(
    kinds: Mapping[ir.Node, Kind], floating: set[ir.Node], sizes: ShapeAnalysis
) -> set[ir.Node]:
    """Return the views from a kernel or an input to a kernel or an output. Others join a plan."""
    reached: list[ir.Node] = []
    outside_plans = {value for n, kind in kinds.items() if kind == "kernel" for value in n.outputs}
    for node, kind in kinds.items():
        if kind == "tensorrt" and node not in floating and is_view(node, sizes):
            x = reads(node)[0]
            if x in outside_plans or (x.is_graph_input() and not x.is_initializer()):
                outside_plans.add(node.outputs[0])
                reached.append(node)
    found = set[ir.Node]()
    for node in reversed(reached):
        users = filter(reads_contents, node.outputs[0].consumers())
        if node.outputs[0].is_graph_output() or any(
            user in found or kinds.get(user, "tensorrt") != "tensorrt" for user in users
        ):
            found.add(node)
    return found


def as_operator(node: ir.Node, sizes: ShapeAnalysis) -> ir.Node:
    """Return a `View`, in no graph, that does what the node does. `sizes` learns its shape."""
    x, y = (ir.Value(name=v.name, type=v.type) for v in (reads(node)[0], node.outputs[0]))
    shape = ir.val(f"{name_of(y)}/shape", ir.DataType.INT64)
    sizes.contents[shape] = np.array(sizes.dims[node.outputs[0]], object)
    return ir.node(View.name(), [x, shape], domain=DOMAIN, outputs=[y], name=node.name)
