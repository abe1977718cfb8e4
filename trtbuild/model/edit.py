"""Making nodes, constants and part-models."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.model.structure import all_nodes, name_of, reads


class Editor:
    """A maker of values whose names are unique in a graph and all of its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken = {value.name for node in all_nodes(graph) for value in node.outputs}
        self._taken.update(node.name for node in all_nodes(graph))  # New nodes take those names.
        for inner in (graph, *graph.subgraphs()):
            self._taken.update(inner.initializers, (value.name for value in inner.inputs))
        self._numbers = itertools.count(1)

    def name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}.{next(self._numbers)}"
        self._taken.add(name)
        return name

    def constant(self, contents: Any, stem: str = "constant") -> ir.Value:
        """Return a new initializer, from a tensor, an array or a list of ints."""
        is_tensor = isinstance(contents, ir.TensorProtocol)
        tensor = contents if is_tensor else ir.Tensor(np.asarray(contents))
        value = ir.Value(
            name=self.name(stem),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        *,
        outputs: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        """Return a node that is in no graph yet."""
        values = [ir.Value(name=self.name(stem)) for _ in range(outputs)]
        return ir.node(
            op_type, inputs, attributes, domain=domain, outputs=values, name=values[0].name
        )

    def cast(self, value: ir.Value, to: ir.DataType) -> ir.Node:
        node = self.node("Cast", [value], f"{value.name}/{to.short_name()}", to=int(to))
        node.outputs[0].dtype, node.outputs[0].shape = to, value.shape
        return node

    def inline(self, node: ir.Node, branch: ir.Graph) -> None:
        """Put one of an If's branches in its place."""
        for value in list(branch.initializers.values()):
            del branch.initializers[name_of(value)]
            value.name = self.name(name_of(value))
            self.graph.register_initializer(value)
        results = list(branch.outputs)
        branch.outputs.clear()
        for inner in list(branch):
            branch.remove(inner)
            for value in inner.outputs:  # Sibling branches may use the same names.
                value.name = value.name and self.name(value.name)
            node.prepend(inner)
        for old, new in zip(node.outputs, results, strict=True):
            self.replace(old, new)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let all who use `old` use `new`. An output of the graph keeps its name."""
        if old.is_graph_output():
            name, old.name = old.name, self.name(f"{old.name}/replaced")
            producer = new.producer()
            if producer is None or new.is_graph_output():
                identity = self.node("Identity", [new], f"{name}/copy")
                (old.producer() or self.graph[0]).prepend(identity)
                new = identity.outputs[0]
            new.name, new.type, new.shape = name, old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Replace `old` by a fresh value, which also takes its name and type."""
        if not old.is_graph_output():
            new.name, old.name = old.name, self.name(f"{old.name}/replaced")
        new.type = old.type
        self.replace(old, new)

    def compute_as(self, value: ir.Value, dtype: ir.DataType) -> None:
        """Retype a node's output, and cast it back, under its old name, for all who use it."""
        producer, name, old = value.producer(), name_of(value), value.dtype
        assert producer is not None and old is not None
        back = self.cast(value, old)
        restored = back.outputs[0]
        restored.meta.update(value.meta)
        ir.convenience.replace_all_uses_with(value, restored, replace_graph_outputs=True)
        back.replace_input_with(0, value)
        value.name, value.type = self.name(f"{name}/{dtype.short_name()}"), ir.TensorType(dtype)
        restored.name = name
        producer.append(back)


def expose(graph: ir.Graph, names: Iterable[str]) -> None:
    """Make those of the nodes' results outputs too."""
    wanted = set(names)
    made = [value for node in graph for value in node.outputs if value.name in wanted]
    graph.outputs.extend(value for value in made if not value.is_graph_output())


def extract(model: ir.Model, nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> ir.Model:
    """Return a model of copies of `nodes`, with inputs for what they read from elsewhere.

    Weights are shared with `model`, not copied.
    """
    outputs = list(outputs)
    made = {value for node in nodes for value in node.outputs}
    needed = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    outer = [value for value in needed if value not in made]
    view = ir.GraphView(
        [value for value in outer if not value.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in outer if value.is_initializer()],
        name=model.graph.name,
        opset_imports=dict(model.opset_imports),
    )
    return _own(view.clone(), model)


def clone(model: ir.Model) -> ir.Model:
    """Return a copy that shares the weights, and keeps all inputs, used or not, in their order."""
    return _own(model.graph.clone(), model)


def _own(graph: ir.Graph, original: ir.Model) -> ir.Model:
    """Return a model of a cloned graph, without the type objects that onnx-ir leaves shared."""
    for inner in (graph, *graph.subgraphs()):
        inner.name = inner.name or "graph"
        made = (value for node in inner for value in node.outputs)
        for value in (*inner.inputs, *inner.initializers.values(), *made):
            if isinstance(value.type, ir.TensorType):
                value.type = ir.TensorType(value.type.dtype)
        for node in inner:
            node.metadata_props.clear()  # Exporters keep stack traces there.
    return ir.Model(graph, ir_version=max(original.ir_version, 4), producer_name="trtbuild")
