"""Narrow the nodes that may be converted, and put casts at the borders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.precision.marks import FP16_FILL, is_hiding
from trtbuild.compiler.precision.named import BY_THE_CHECK
from trtbuild.compiler.precision.rules import downcast_operands, keep_in_fp32
from trtbuild.compiler.precision.share import fp32_share
from trtbuild.compiler.precision.structure import MOVES, is_float
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.structure import all_nodes, constant, label, name_of, op, stand_for

_FLOAT = ir.DataType.FLOAT


@compiler_pass(when=lambda unit: unit.precision.opset)
def convert_opset(unit: Unit) -> None:
    """Convert the model to an opset whose heavy operators take the build's type."""
    unit.model = raise_opset(unit.model, unit.precision.opset)


@compiler_pass(when=lambda unit: unit.precision.is_reduced)
def downcast(unit: Unit) -> None:
    """Downcast all but the nodes that must stay in FP32, and report those."""
    report, dtype = unit.report, ir.DataType.from_numpy(np.dtype(unit.precision.dtype))
    named = unit.named | {BY_THE_CHECK: [*unit.named.get(BY_THE_CHECK, ()), *unit.decisions.mended]}
    is_settled = unit.decisions.kept_in_fp32 is not None
    kept = report.kept_in_fp32 = downcast_model(
        unit.model, dtype, unit.magnitudes, named, only_named=is_settled
    )
    report.fp32_share, report.fp32_cause = fp32_share(unit.model, unit.profile, kept)


def downcast_model(
    model: ir.Model,
    reduced: ir.DataType,
    magnitudes: Mapping[str, float] | None,
    named: Mapping[str, Sequence[str]] | None = None,
    *,
    only_named: bool = False,
) -> dict[str, list[str]]:
    """Rewrite a normalised model in place. Returns the nodes that stay in FP32, by reason."""
    graph = model.graph
    reasons = keep_in_fp32(model, reduced, magnitudes, named or {}, only_named)
    plan: dict[ir.Node, set[ir.Value]] = {}
    converted: set[ir.Value] = set()
    for node in graph:
        if node not in reasons and not _follows_fp32(node, converted):
            plan[node] = downcast_operands(node, model, reduced) or set()
            converted.update(plan[node].intersection(node.outputs))

    converter = _Converter(graph)
    fp32_inputs = {node: [*map(is_float, node.inputs)] for node in all_nodes(graph)}
    for node in list(graph):
        changing = plan.get(node, set())
        for inner in all_nodes([node]):
            for index, value in enumerate(inner.inputs):
                if value is not None and fp32_inputs[inner][index] and value.graph is graph:
                    wanted = reduced if value in changing else _FLOAT
                    if op(inner) not in ("Cast", "Shape", "Size"):  # These take any type.
                        inner.replace_input_with(index, converter.as_type(value, wanted, node))
        for value in changing.intersection(node.outputs):
            value.type = ir.TensorType(reduced)
            _retype_attributes(node, reduced)
    for value in dict.fromkeys(graph.outputs):
        if value in converted:
            converter.restore_output(value)
    prune(model)

    report: dict[str, list[str]] = {}
    for node in graph:
        if node in reasons:
            report.setdefault(reasons[node], []).append(label(node))
    return report


def _follows_fp32(node: ir.Node, converted: set[ir.Value]) -> bool:
    """Return whether a node only moves an FP32 tensor, and so leaves it in FP32."""
    variables = [v for v in node.inputs if is_float(v) and constant(v) is None]
    if op(node) == "Cast":  # To float, and straight out of the model.
        return node.outputs[0].is_graph_output() or not converted.issuperset(variables)
    return op(node) in MOVES and not converted.issuperset(variables)


def _retype_attributes(node: ir.Node, reduced: ir.DataType) -> None:
    if op(node) == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(reduced))
    elif op(node) in ("ConstantOfShape", "Constant"):
        old = node.attributes.get_tensor("value") or ir.tensor([0.0], _FLOAT)
        new = ir.Tensor(old.numpy().astype(reduced.numpy()), reduced)
        node.attributes["value"] = ir.AttrTensor("value", new)


class _Converter:
    """A maker of casts, which converts each value at most once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._editor = Editor(graph)
        self._converted: dict[ir.Value, ir.Value] = {}

    def as_type(self, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in self._converted:
            if (array := constant(value)) is not None:
                if is_hiding(value) and dtype == ir.DataType.FLOAT16:
                    array = np.where(np.isinf(array), array, np.maximum(array, FP16_FILL))
                tensor = ir.Tensor(array.astype(dtype.numpy()), dtype)
                self._converted[value] = self._editor.constant(
                    tensor, f"{value.name}/{dtype.short_name()}"
                )
            else:
                cast = self._editor.cast(value, dtype)
                before.prepend(cast)
                self._converted[value] = cast.outputs[0]
        return self._converted[value]

    def restore_output(self, value: ir.Value) -> None:
        graph, name = self._editor.graph, name_of(value)
        cast = self._editor.cast(value, _FLOAT)
        graph.append(cast)
        stand_for(value, [value])
        value.name, cast.outputs[0].name = self._editor.name(f"{name}/downcast"), name
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = cast.outputs[0]
