"""Let no Shape keep alive a node that a norm has taken in."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, users
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op, subgraphs


def measure_inputs(editor: Editor, dims: Mapping[ir.Value, Dims]) -> None:
    """Where only Shapes read a node's result, let them read its inputs, and remove the node."""
    for node in reversed(list(editor.graph)):
        if subgraphs(node) or any(
            users(value) or value.is_graph_output() for value in node.outputs
        ):
            continue
        for value in node.outputs:
            for user in value.consumers():
                _measure(user, node, dims.get(value), editor, dims)
        if not any(value.uses() for value in node.outputs):
            editor.graph.remove(node, safe=True)


def _measure(
    user: ir.Node, node: ir.Node, own: Dims | None, editor: Editor, dims: Mapping[ir.Value, Dims]
) -> None:
    given = inputs_of(node)
    if own is None or user.graph is not editor.graph or op(user) not in ("Shape", "Size"):
        return
    is_lookup = op(node) == "Gather" and own and isinstance(own[-1], int)
    if alike := next((value for value in given if dims.get(value) == own), None):
        user.replace_input_with(0, alike)
    elif is_lookup and op(user) == "Shape" and own == (*dims.get(given[1], ()), own[-1]):
        emit, span = Emitter(editor, user), user.attributes
        whole = emit("Concat", emit("Shape", given[1]), [own[-1]], axis=0)
        start, end = span.get_int("start", 0), span.get_int("end", len(own))
        editor.replace(user.outputs[0], emit.slice(whole, 0, start, end))
        editor.graph.remove(user, safe=True)
