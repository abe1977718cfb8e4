"""Leave the trimming of a model's outputs to the session, so that the engine never waits."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.normalise import prune
from trtbuild.model.edit import Editor
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import name_of
from trtbuild.plugins.nms.trim import Trim


def leave_padded(model: ir.Model) -> dict[str, str]:
    """Drop each final Trim, and return the name of the count, now an output, that trims each."""
    graph, editor = model.graph, Editor(model.graph)
    counts: dict[str, ir.Value] = {}
    for value in list(graph.outputs):
        node = value.producer()
        if node is None or value.index() or not isinstance(operator_of(node), Trim):
            continue
        is_last = not any(output.uses() for output in node.outputs)
        if is_last and not node.outputs[1].is_graph_output() and inputs_of(node)[1].producer():
            padded, counts[name_of(value)] = inputs_of(node)
            value.shape = None
            editor.replace(value, padded)
    for output, count in counts.items():
        if not count.is_graph_output():
            count.name, count.shape = editor.name(f"{output}_count"), ir.Shape([])
            graph.outputs.append(count)
    prune(model)
    return {output: name_of(count) for output, count in counts.items()}
