"""Adding nodes to a graph in few words."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.model.edit import Editor
from trtbuild.model.operators import make_node
from trtbuild.model.structure import all_nodes, constant, name_of, op, stand_for, subgraphs
from trtbuild.plugins.spec import Operator


class Emitter:
    """A maker of nodes just before `anchor`. Arrays and lists become constants.

    The helpers use only operators that are spelt alike in opset 11 and all later ones.
    """

    def __init__(self, editor: Editor, anchor: ir.Node, originals: Sequence[ir.Value] = ()) -> None:
        self.editor, self._anchor, self._originals = editor, anchor, originals
        self._stem = anchor.name or name_of(anchor.outputs[0])
        self._numbers: ir.DataType | None = None

    def standing_for(self, originals: Iterable[ir.Value]) -> Emitter:
        """Return an emitter whose results have the collected magnitudes of those tensors."""
        return Emitter(self.editor, self._anchor, list(originals))

    def typed(self, dtype: ir.DataType) -> Emitter:
        """Return an emitter that gives that type to Python's own numbers, but not to lists."""
        typed = copy.copy(self)
        typed._numbers = dtype
        return typed

    def value(self, given: Any) -> ir.Value:
        if self._numbers and type(given) in (int, float):
            given = np.array(given, self._numbers.numpy())
        return given if isinstance(given, ir.Value) else self.editor.constant(given)

    def many(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        values = [None if given is None else self.value(given) for given in inputs]
        stem = f"{self._stem}/{op_type}"
        node = self.editor.node(op_type, values, stem, outputs=count, **attributes)
        self._anchor.prepend(node)
        for result in node.outputs if self._originals else ():
            stand_for(result, self._originals)
        return node.outputs

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Emit a node, whose result has its input's type until types are inferred."""
        values = [*map(self.value, inputs)]
        (result,) = self.many(op_type, 1, *values, **attributes)
        if op_type in _SAME_TYPE and (dtype := values[op_type == "Where"].dtype):
            result.dtype = dtype
        return result

    def operator(self, operator: Operator, *inputs: Any) -> Sequence[ir.Value]:
        stem = f"{self._stem}/{type(operator).__name__}"
        node = make_node(self.editor, operator, [*map(self.value, inputs)], stem)
        self._anchor.prepend(node)
        return node.outputs

    def inline(self, graph: ir.Graph, *arguments: ir.Value | None) -> list[ir.Value]:
        """Emit a copy of a body on those arguments, and return its results."""
        body = graph.clone(allow_outer_scope_values=True)
        given = dict(zip(body.inputs, arguments, strict=True))
        given |= {v: self.editor.constant(v.const_value) for v in body.initializers.values()}
        for node in body:
            if op(node) == "Constant" and (array := constant(node.outputs[0])) is not None:
                given[node.outputs[0]] = self.value(array)
        results = [given.get(value) or value for value in body.outputs]
        body.outputs.clear()
        for node in all_nodes(body):
            node.name = self.editor.name(f"{self._stem}/{node.op_type}")
            for index, value in enumerate(node.inputs):
                if value in given:
                    node.replace_input_with(index, given[value])
            inner = [v for g in subgraphs(node) for v in (*g.inputs, *g.initializers.values())]
            for value in (*node.outputs, *inner):
                value.name = value.name and self.editor.name(f"{node.name}/{value.name}")
        for node in list(body):
            body.remove(node)
            self._anchor.prepend(node)
        return results

    def replace_anchor(self, operator: Operator, *inputs: Any) -> None:
        """Put an operator of ours in the place of the anchor."""
        for old, new in zip(self._anchor.outputs, self.operator(operator, *inputs), strict=True):
            self.editor.replace(old, new)

    def cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        if value.dtype == to:
            return value
        node = self.editor.cast(value, to)
        self._anchor.prepend(node)
        return node.outputs[0]

    def reshape(self, value: Any, *shape: int) -> ir.Value:
        return self("Reshape", value, np.array(shape, np.int64))

    def slice(self, value: ir.Value, axis: int, start: int, end: int = 2**62) -> ir.Value:
        return self("Slice", value, [start], [end], [axis])

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """Emit the length of an axis, as a scalar."""
        return self("Gather", self("Shape", value), axis)

    def positions(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Range", 0, self.length(value, axis), 1)


_SAME_TYPE = {
    "Reshape", "Slice", "Gather", "Transpose", "Concat", "Where", "Max", "Min", "Mul", "Add",
    "Expand", "MatMul",
}  # fmt: skip
