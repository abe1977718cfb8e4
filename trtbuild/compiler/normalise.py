"""Tidy a graph without changing any result.

The passes are listed one by one: general optimisers take liberties, such as dropping `x + 1e-9`.
onnx-ir's own Identity removal would rename tensors, and magnitudes go by name.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from trtbuild.errors import InputError
from trtbuild.model.inference import infer_types
from trtbuild.model.save import skeleton
from trtbuild.model.structure import all_nodes, constant, input_at, op

_ANY_OPSET = 17


def normalise(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, 4)  # Older ones list initializers as inputs.
    if all(node.domain for node in all_nodes(model.graph)):  # The passes add ONNX's own nodes.
        model.opset_imports.setdefault("", _ANY_OPSET)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _drop_identities(model.graph)
    _drop_unit_splits(model.graph)
    _spell_onesided(model.graph)
    prune(model)
    _forget_declared_shapes(model.graph)
    infer_types(model)


def prune(model: ir.Model) -> None:
    """Remove the nodes and weights that no output needs."""
    for graph in (*reversed(list(model.graph.subgraphs())), model.graph):
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                for inner in all_nodes([node]):  # Or its subgraphs would still count as users.
                    for index in range(len(inner.inputs)):
                        inner.replace_input_with(index, None)
                graph.remove(node)
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]


def _drop_identities(graph: ir.Graph) -> None:
    for node in all_nodes(graph):
        if op(node) == "Identity" and not node.outputs[0].is_graph_output():
            source = node.inputs[0]
            assert source is not None
            ir.convenience.replace_all_uses_with(node.outputs[0], source)


def _drop_unit_splits(graph: ir.Graph) -> None:
    """Spell PyTorch's unbind so that ONNX's inference drops its axis, as ONNX Runtime does."""
    for node in all_nodes(graph):
        split = constant(input_at(node, 1)) if op(node) == "SplitToSequence" else None
        if split is not None and split.tolist() == 1:
            node.resize_inputs(1)


def _spell_onesided(graph: ir.Graph) -> None:
    """Write out STFT's default, as inference before ONNX 1.24 takes the opposite one."""
    for node in all_nodes(graph):
        if op(node) == "STFT" and "onesided" not in node.attributes:
            node.attributes.add(ir.AttrInt64("onesided", 1))


def _forget_declared_shapes(graph: ir.Graph) -> None:
    """Forget all shapes but the inputs': exporters leave traced sizes on dynamic tensors."""
    for node in all_nodes(graph):
        if not node.domain:
            for value in node.outputs:
                value.shape = None


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """Return an equivalent model with at least that opset, and with the same names."""
    if model.opset_imports.get("", version) >= version:
        return model
    try:
        if model.opset_imports[""] < 9 <= version and "Scan" in map(op, all_nodes(model.graph)):
            raise RuntimeError("it would drop the batch axis of a Scan's inputs and outputs")
        proto = onnx.version_converter.convert_version(skeleton(model), version)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"ONNX cannot convert the model from opset {model.opset_imports['']} to {version}",
            str(error)[-300:],
            hint=f"export the model with opset {version} or later",
        ) from error
    converted = ir.serde.deserialize_model(proto)
    converted.ir_version = max(converted.ir_version, 10)
    for name, value in converted.graph.initializers.items():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = model.graph.initializers[name].const_value
    if model.opset_imports[""] < 11 <= version:  # Before 1.24, it leaves the new defaults.
        for node in (node for node in all_nodes(converted.graph) if op(node) == "Resize"):
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    normalise(converted)
    return converted
