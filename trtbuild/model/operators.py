"""Nodes that stand for operators of ours."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.model.edit import Editor
from trtbuild.plugins import catalogue
from trtbuild.plugins.adapter import VERSION
from trtbuild.plugins.spec import DOMAIN, Operator

_SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"
_FOR_THE_PARSER = ("plugin_version", "plugin_namespace", _SHAPE_INPUTS)


def is_ours(node: ir.Node) -> bool:
    return node.domain == DOMAIN


def operator_of(node: ir.Node | None) -> Operator | None:
    """Return the operator of ours that a node is, or that can stand in for it."""
    if node is None or not (is_ours(node) or node.op_type in catalogue.stand_ins()):
        return None
    attributes = {k: a.value for k, a in node.attributes.items() if k not in _FOR_THE_PARSER}
    if is_ours(node):
        return catalogue.create(node.op_type, attributes)
    return catalogue.stand_ins()[node.op_type].from_foreign(attributes).for_inputs(len(node.inputs))


def data_inputs(node: ir.Node, operator: Operator) -> list[ir.Value]:
    """Return all of a node's inputs but its shape inputs."""
    inputs = [value for value in node.inputs if value is not None]
    return inputs[: len(inputs) - operator.shape_input_count]


def set_output_types(node: ir.Node, operator: Operator) -> bool:
    """Type a node's outputs, and return whether that told anything new."""
    inputs = [value.dtype for value in data_inputs(node, operator)]
    if None in inputs:
        return False
    dtypes = operator.output_types([dtype.numpy() for dtype in inputs if dtype is not None])
    operator.require(len(node.outputs) == len(dtypes), f"{len(dtypes)} outputs")
    before = [value.dtype for value in node.outputs]
    for value, dtype in zip(node.outputs, dtypes, strict=True):
        value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
    return before != [value.dtype for value in node.outputs]


def make_node(editor: Editor, operator: Operator, inputs: Sequence[ir.Value], stem: str) -> ir.Node:
    """Return a node, in no graph yet, with what TensorRT's parser needs to find the plugin."""
    attributes = operator.attributes() | {"plugin_version": VERSION, "plugin_namespace": DOMAIN}
    if indices := list(operator.shape_inputs(len(inputs))):
        attributes[_SHAPE_INPUTS] = indices
    editor.graph.opset_imports[DOMAIN] = 1
    node = editor.node(
        operator.name(), inputs, stem, outputs=operator.output_count, domain=DOMAIN, **attributes
    )
    set_output_types(node, operator)
    return node
