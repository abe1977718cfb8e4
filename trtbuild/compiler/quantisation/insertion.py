"""Write a plan's Q/DQ nodes into the FP16 graph, where TensorRT fuses them."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.quantisation import Scaling
from trtbuild.compiler.analysis.matching import inputs_of, only_user
from trtbuild.compiler.quantisation.layers import Layer, find_layers
from trtbuild.compiler.quantisation.levels import level_type
from trtbuild.compiler.quantisation.operands import Weights, along, unpacked
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.cpu.rounding import QUANTISED_AS
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, op
from trtbuild.precisions import Precision
from trtbuild.shapes.feeds import Array

log = logging.getLogger(__name__)


@compiler_pass(when=lambda unit: unit.decisions.quantised)
def quantise(unit: Unit) -> None:
    """Quantise each layer that has a scaling, unless it has been kept in FP32 since."""
    plan = unit.decisions.quantised
    assert plan is not None
    graph, precision = unit.model.graph, unit.precision
    planned = {layer.tensor: layer for layer in plan.layers if layer.scaling}
    editor, dtype = Editor(graph), level_type(precision).numpy()
    made: dict[tuple[ir.Value, float, str | None], ir.Value] = {}
    for layer in [*find_layers(graph)]:
        x = layer.input
        record = planned.pop(layer.key, None) if x.dtype == ir.DataType.FLOAT16 else None
        if not (record and (scaling := record.scaling)):
            continue
        emit = Emitter(editor, layer.node)
        if (way := (x, scaling.scale, scaling.smoothing)) not in made:
            if scaling.smoothing and layer.weights is not None:
                factors = along(unpacked(scaling.smoothing), layer.axis, layer.weights.ndim)
                x = emit("Mul", x, factors.astype(np.float16))
            operands = emit.value(np.float16(scaling.scale)), emit.value(np.zeros((), dtype))
            made[way] = emit("DequantizeLinear", emit("QuantizeLinear", x, *operands), *operands)
        layer.node.replace_input_with(layer.index, made[way])
        if not layer.is_skip:
            _quantise_weights(layer, scaling, precision, emit)
    graph.metadata_props[QUANTISED_AS] = precision.name
    if planned:
        log.warning("no longer quantised: %s", ", ".join(r.node for r in planned.values()))
        left = {"scaling": None, "left": "a repair has since kept it in FP32"}
        layers = [replace(r, **left) if r.tensor in planned else r for r in plan.layers]  # type: ignore[arg-type]
        unit.decisions = replace(unit.decisions, quantised=replace(plan, layers=layers))


def _quantise_weights(layer: Layer, scaling: Scaling, precision: Precision, emit: Emitter) -> None:
    made, dtype = Weights(layer).quantised(scaling, precision), level_type(precision).numpy()
    scales, zeros = made.scales.astype(np.float16), np.zeros(len(made.scales), dtype)
    weights = emit(
        "DequantizeLinear", made.levels.astype(dtype), scales, zeros, axis=layer.weight_axes[1]
    )
    if made.correction is not None:
        _correct(layer, along(made.correction, layer.axis, made.levels.ndim), emit)
    layer.node.replace_input_with(1, weights)


def _correct(layer: Layer, correction: Array, emit: Emitter) -> None:
    """Add it to the layer's bias, or to the result if there is no bias to take it."""
    node, result = layer.node, layer.node.outputs[0]
    user, bias = only_user(result), input_at(node, 2)
    takes_bias = op(node) != "MatMul" and node.attributes.get_float("beta", 1.0) == 1
    correction = correction * node.attributes.get_float("alpha", 1.0)
    if takes_bias and (old := constant(bias) if bias else np.zeros(())) is not None:
        node.resize_inputs(3)
        node.replace_input_with(2, emit.value((old + correction.ravel()).astype(np.float16)))
        return
    for index, value in enumerate(inputs_of(user) if user and op(user) == "Add" else ()):
        if user and (old := constant(value)) is not None:
            user.replace_input_with(index, emit.value((old + correction).astype(np.float16)))
            return
    added = emit.editor.node("Add", [None, emit.value(correction.astype(np.float16))], "corrected")
    added.outputs[0].type, added.outputs[0].shape = result.type, result.shape
    node.append(added)
    emit.editor.replace(result, added.outputs[0])
    added.replace_input_with(0, result)
