"""Let no Shape keep alive a node whose result nothing reads."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, users
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op, subgraphs
from trtbuild.shapes.symbolic import Expr, Size


def drop_unread(editor: Editor, sizes: ShapeAnalysis) -> None:
    """Remove such nodes, where their shapes can be had from their inputs or the model's."""
    for node in reversed(list(editor.graph)):
        if subgraphs(node) or any(users(v) or v.is_graph_output() for v in node.outputs):
            continue
        for value in (value for value in node.outputs if value in sizes.dims):
            alike = [v for v in inputs_of(node) if sizes.dims.get(v) == sizes.dims[value]]
            for user in (user for user in value.consumers() if op(user) == "Shape"):
                if alike:
                    user.replace_input_with(0, alike[0])
                elif user.graph is editor.graph:
                    _measure_inputs(user, editor, sizes)
        if not any(value.uses() for value in node.outputs):
            editor.graph.remove(node, safe=True)


def _measure_inputs(shape: ir.Node, editor: Editor, sizes: ShapeAnalysis) -> None:
    old, emit = shape.outputs[0], Emitter(editor, shape)
    wanted: list[Size] = sizes.contents[old].tolist() if old in sizes.contents else []
    unknown = [size for size in wanted if isinstance(size, Expr)]
    if not wanted or any(size.op != "dim" for size in unknown) or sizes.inner_symbols(unknown):
        return
    parts = [
        emit("Gather", emit("Shape", sizes.origins[n]), [n.args[1]]) if isinstance(n, Expr) else [n]
        for n in wanted
    ]
    new = emit("Concat", *parts, axis=0)
    sizes.dims[new], sizes.contents[new] = sizes.dims[old], sizes.contents[old]
    editor.take_over(old, new)
    editor.graph.remove(shape, safe=True)
