"""An If's branches and a Loop's body, as models of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from trtbuild.model.dependence import is_counted, is_sized_by_data, shape_operands
from trtbuild.model.edit import Editor, extract
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import (
    HEAVY,
    all_nodes,
    ancestors,
    constant,
    name_of,
    op,
    reads,
    subgraphs,
)


def bodies(node: ir.Node) -> list[ir.Graph]:
    """Return a Loop's body, or an If's branch for true and then its branch for false."""
    names = ("then_branch", "else_branch") if op(node) == "If" else ("body",)
    return [node.attributes[name].as_graph() for name in names]


def can_open(node: ir.Node) -> bool:
    """Return whether it is an If or a Loop that takes and gives only tensors of numbers."""
    if op(node) not in ("If", "Loop"):
        return False
    if any(op(inner) == "Scan" for inner in all_nodes([node])):
        return False  # ONNX Runtime runs a Scan only with the ranks that the whole model gives.
    return all(
        isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
        for value in (*reads(node), *node.outputs)
    )


def holds_work(node: ir.Node) -> bool:
    """Return whether it can be opened, and holds a product or an operator of ours."""
    return can_open(node) and any(op(n) in HEAVY or operator_of(n) for n in all_nodes([node]))


def hides_sizes(node: ir.Node) -> bool:
    """Return whether it can be opened, and only a run may tell how large things get inside."""
    inside = [inner for graph in subgraphs(node) for inner in all_nodes(graph)]
    return can_open(node) and (
        (op(node) == "Loop" and not is_counted(node))
        or any(map(is_sized_by_data, inside))
        or any(constant(value) is None for inner in inside for value in shape_operands(inner))
    )


def body_model(
    model: ir.Model, graph: ir.Graph, copied: Callable[[ir.Node], bool] = lambda node: False
) -> tuple[ir.Model, dict[str, ir.Value]]:
    """Return a subgraph as a model, and the value that each of its inputs stands for.

    Those are its own inputs, and then the outer values that it reads. It gets a copy, under a new
    name, of each outer node that it needs and that `copied` accepts.
    """
    wanted = [*graph.outputs, *(value for node in graph for value in reads(node))]
    outer = ancestors((value for value in wanted if value.graph is not graph), copied)
    makers = {node for value in outer if (node := value.producer()) and copied(node)}
    nodes = [node for node in all_nodes(model.graph) if node in makers] if makers else []
    body, editor = extract(model, [*nodes, *graph], graph.outputs), Editor(model.graph)
    for node in list(body.graph)[: len(nodes)]:
        for value in node.outputs:
            value.name = editor.name(f"{value.name}/in/{graph.outputs[0].name}")
    used = {value.name: value for value in body.graph.inputs}
    own = [used.pop(v.name, ir.Value(name=v.name, type=v.type)) for v in graph.inputs]
    body.graph.inputs.clear()
    body.graph.inputs.extend([*own, *used.values()])
    sources = {name_of(value): value for value in (*graph.inputs, *wanted, *outer)}
    given = {name_of(value): sources[name_of(value)] for value in body.graph.inputs}
    give_outputs_makers(body, editor)
    return body, given


def put_back(
    model: ir.Model, graph: ir.Graph, body: ir.Model, given: Mapping[str, ir.Value]
) -> None:
    """Make a subgraph hold what `body_model` made of it, after that was rewritten."""
    graph.outputs.clear()
    for node in all_nodes(old := list(graph)):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    graph.remove(old)
    graph.initializers.clear()
    editor, inner = Editor(model.graph), body.graph
    nodes, outputs, weights = list(inner), list(inner.outputs), list(inner.initializers.values())
    for value in inner.inputs:
        ir.convenience.replace_all_uses_with(value, given[name_of(value)])
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    for value in weights:  # Only the main graph's stay out of the protobuf.
        same = model.graph.initializers.get(name_of(value))
        if same is not None and same.const_value is value.const_value:
            ir.convenience.replace_all_uses_with(value, same)
        else:
            value.name = editor.name(name_of(value))
            model.graph.register_initializer(value)
    for value in (value for node in all_nodes(nodes) for value in node.outputs if value.name):
        value.name = editor.name(name_of(value))
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    model.graph.opset_imports.update({k: v for k, v in body.opset_imports.items() if k})


def give_outputs_makers(model: ir.Model, editor: Editor) -> None:
    """Put an Identity before each output that is an input, a constant or a repeat."""
    outputs = model.graph.outputs
    for index, value in enumerate(outputs):
        if value.producer() is None or value in outputs[:index]:
            node = editor.node("Identity", [value], f"{value.name}/output")
            node.outputs[0].type = value.type
            model.graph.append(node)
            outputs[index] = node.outputs[0]


def name_apart(graph: ir.Graph) -> None:
    """Rename the tensors of subgraphs that share a name, since ranges and buffers go by name."""
    if not (inner := list(graph.subgraphs())):
        return
    editor, taken = Editor(graph), set[str]()
    for each in (graph, *inner):
        made = [value for node in each for value in node.outputs]
        for value in (*each.inputs, *list(each.initializers.values()), *made):
            if value.name in taken:
                value.name = editor.name(name_of(value))
            taken.update([value.name] if value.name else ())
