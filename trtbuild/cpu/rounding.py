"""Make FP16 and BF16 graphs round on the CPU as they do on a GPU.

ONNX Runtime has few such kernels: it refuses most BF16 nodes, and computes whole runs of FP16
nodes in FP32, which hides overflow. Here each node computes in FP32 and rounds its own results.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from trtbuild.model.edit import Editor
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, op, subgraphs
from trtbuild.precisions import PRECISIONS, Precision, coarsest

QUANTISED_AS = "trtbuild.precision"
"""In the metadata of a graph that a build has quantised."""
_REDUCED = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_EXACT = {"Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "Shape", "Size", "Gather"}


def reduced_types(graph: ir.Graph) -> set[ir.DataType]:
    """Return which of FP16 and BF16 the graph uses."""
    used: set[int | None] = {value.dtype for value in graph.inputs}
    for node in all_nodes(graph):
        used.update(value.dtype for value in node.inputs if value is not None)
        if op(node) == "Cast":
            used.add(node.attributes.get_int("to"))
    return {dtype for dtype in _REDUCED if dtype in used}


def round_each_node(graph: ir.Graph) -> None:
    """Rewrite a graph whose types have been inferred."""
    editor = Editor(graph)
    for node in list(all_nodes(graph)):
        if op(node) in _EXACT or subgraphs(node) or operator_of(node) or not _is_plain(node):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in _REDUCED:
                upcast = editor.cast(value, ir.DataType.FLOAT)
                node.prepend(upcast)
                node.replace_input_with(index, upcast.outputs[0])
        for value in node.outputs:
            if value.dtype in _REDUCED:
                editor.compute_as(value, ir.DataType.FLOAT)


def round_float64(graph: ir.Graph, exact: Collection[ir.Node]) -> None:
    """Round to float32 what the other nodes read in float64, as TensorRT does."""
    editor, spared = Editor(graph), set(exact)
    for node in list(all_nodes(node for node in graph if node not in spared)):
        for index, value in enumerate(node.inputs):
            if value is not None and value.type == ir.TensorType(ir.DataType.DOUBLE):
                down = editor.cast(value, ir.DataType.FLOAT)
                up = editor.cast(down.outputs[0], ir.DataType.DOUBLE)
                node.prepend([down, up])
                node.replace_input_with(index, up.outputs[0])


def _is_plain(node: ir.Node) -> bool:
    """Return whether the types of its outputs follow from those of its tensor inputs."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    typed_by_attribute = "dtype" in node.attributes or "output_dtype" in node.attributes
    return not typed_by_attribute and all(isinstance(v.type, ir.TensorType) for v in values)


def own_precision(graph: ir.Graph) -> Precision:
    """Return the coarsest precision in which a graph computes."""
    if quantised := PRECISIONS.get(graph.metadata_props.get(QUANTISED_AS, "")):
        return quantised
    return coarsest({dtype.numpy().name for dtype in reduced_types(graph)})
