"""Put the body by which ONNX defines an operator in the place of its node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def expand(place: Place, emit: Emitter) -> Results:
    node, schema = place.node, onnx.defs.get_schema(place.node.op_type, place.opset)
    proto = ir.serde.serialize_node(node)
    function = _function(place, schema, proto)
    defaults = {name: a.default_value for name, a in schema.attributes.items()}
    _bind(function.node, defaults | {attribute.name: attribute for attribute in proto.attribute})
    wanted = [
        name for name, value in zip(function.output, node.outputs, strict=False) if value.name
    ]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in side] for side in (function.input, wanted)
    )
    body = ir.serde.deserialize_graph(
        onnx.helper.make_graph(function.node, "body", inputs, outputs)
    )
    results = iter(emit.inline(body, *map(place.input, range(len(body.inputs)))))
    return [next(results) if value.name else None for value in node.outputs]


def _function(place: Place, schema: Any, node: onnx.NodeProto) -> onnx.FunctionProto:
    """Return the newest body that the model's opset has."""
    version = max((v for v in schema.all_function_opset_versions if v <= place.opset), default=0)
    expect(version, "ONNX gives it no body in this opset")
    if version in schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [_type(value).SerializeToString() for value in place.node.inputs]
    build = schema.get_context_dependent_function_with_opset_version
    function = onnx.FunctionProto.FromString(build(version, node.SerializeToString(), types))
    expect(function.node, "ONNX gives it no body for these inputs")
    return function


def _type(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    expect(value.dtype, f"the type of {value.name} is not known")
    return ir.serde.serialize_value(value).type


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Give each attribute that refers to one of the caller's its value, or drop it."""
    for node in nodes:
        for attribute in list(node.attribute):
            name, source = attribute.name, given.get(attribute.ref_attr_name)
            if not attribute.ref_attr_name:
                _bind(attribute.g.node, given)
            elif source is not None and source.type:
                attribute.CopyFrom(source)
                attribute.name = name
            else:
                node.attribute.remove(attribute)


_WITH_BODIES = """Bernoulli BlackmanWindow CenterCropPad FlexAttention GeGLU Gelu
GroupedMatMul HammingWindow HannWindow LogCumSumExp Mish NegativeLogLikelihoodLoss RMSNormalization
RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Swish"""

REWRITES = (
    Rewrite(_WITH_BODIES, expand, Place.is_lacking),
    # The parser claims these, and then looks for plugins that TensorRT does not bring.
    Rewrite("CausalConvWithState LinearAttention", expand),
    Rewrite("LayerNormalization", expand, lambda place: len(place.node.outputs) > 1),
    Rewrite("Celu", expand, lambda place: place.dtype.bitwidth == 16),
)
