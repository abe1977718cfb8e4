"""Types and declared shapes for every value, from ONNX's own inference."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from trtbuild.errors import InputError
from trtbuild.model.operators import operator_of, set_output_types
from trtbuild.model.save import skeleton
from trtbuild.model.structure import subgraphs


def infer_types(model: ir.Model) -> None:
    """Annotate in place. What cannot be inferred, as after an unknown operator, stays."""
    while True:
        _infer_standard(model)
        known = [(node, operator) for node in model.graph if (operator := operator_of(node))]
        if not any([set_output_types(*pair) for pair in known]):  # noqa: C419 (all must run)
            return


def _infer_standard(model: ir.Model) -> None:
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton(model), data_prop=False)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputError(
            "the model is not valid ONNX", str(error)[:300], hint="export the model again"
        ) from error
    for value, info in _pairs(model.graph, inferred.graph):
        value.type = ir.serde.deserialize_type_proto_for_type(info.type) or value.type
        shape = ir.serde.deserialize_type_proto_for_shape(info.type)
        if shape is not None:
            # Inference invents names for unknown dims, which would clash on its next run.
            value.shape = ir.Shape(None if str(d).startswith("unk__") else d for d in shape)


def _pairs(
    graph: ir.Graph, proto: onnx.GraphProto
) -> Iterator[tuple[ir.Value, onnx.ValueInfoProto]]:
    infos = {info.name: info for info in (*proto.value_info, *proto.output)}
    yield from (pair for pair in zip(graph.inputs, proto.input, strict=False) if not pair[0].type)
    for node, node_proto in zip(graph, proto.node, strict=True):
        yield from ((value, infos[value.name]) for value in node.outputs if value.name in infos)
        inner = [a.g for a in node_proto.attribute if a.type == onnx.AttributeProto.GRAPH]
        for pair in zip(subgraphs(node), inner, strict=True):
            yield from _pairs(*pair)
