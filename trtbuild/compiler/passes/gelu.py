"""Spell the GELU after a linear layer so that it is a cheap epilogue of that layer's product.

Erf in an epilogue makes TensorRT-RTX take half as long again over the product. This spelling is
within 3e-5 of GELU everywhere, which is less than FP16 loses in `1 + Erf(x)` from x = 0.13 on.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, only_user, scaling
from trtbuild.compiler.analysis.projections import projection
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, is_named, op

COEFFICIENTS = np.array([0.7975079, 3.7005646e-2, -3.515168e-4], np.float32)
"""GELU is x / 2 * (1 + tanh(x * p(u))), for a minimax polynomial p in u = min(x², CAP)."""
CAP = np.float32(36)
_ROOT_HALF = math.sqrt(0.5)


def may_be_gelu(node: ir.Node) -> bool:
    is_exact = op(node) == "Gelu" and node.attributes.get_string("approximate", "none") == "none"
    return is_exact or op(node) == "Erf"


@compiler_pass(
    when=lambda unit: unit.precision.is_reduced and any(map(may_be_gelu, unit.model.graph)),
    opset=11,
    rewrite="gelu",
)
def gelu_as_tanh(unit: Unit) -> None:
    model, spared = unit.model, unit.spared
    editor = Editor(model.graph)
    for node in filter(may_be_gelu, list(model.graph)):
        x, made = _around(node) if op(node) == "Erf" else (inputs_of(node)[0], [*node.outputs])
        layer = projection(x) if x and x.dtype == ir.DataType.FLOAT else None
        if not x or not layer or is_named([*made, *layer.values], spared):
            continue
        inside = {value.producer() for value in made}
        if x.is_graph_output() or not inside.issuperset(x.consumers()):
            continue
        numbers = [constant(value) for part in inside if part for value in part.inputs]
        if any(array is not None and array.ndim > 1 for array in numbers):  # It may add axes.
            continue
        anchor = made[-1].producer()
        assert anchor is not None
        # TensorRT makes an epilogue only of what follows a product of two matrices.
        emit, (depth, width) = Emitter(editor, anchor), layer.weights.shape
        rows = emit.standing_for([layer.input]).reshape(layer.input, -1, depth)
        before, after = emit.standing_for(layer.values), emit.standing_for(made[-1:])
        h = before("MatMul", rows, np.ascontiguousarray(layer.weights))
        h = before("Add", h, layer.bias.copy()) if layer.bias.any() else h
        u = emit("Min", emit("Mul", h, h), CAP)
        slope = emit("Add", emit("Mul", u, COEFFICIENTS[2]), COEFFICIENTS[1])
        slope = emit("Add", emit("Mul", slope, u), COEFFICIENTS[0])
        gate = emit("Add", emit("Tanh", emit("Mul", slope, h)), np.float32(1))
        y = after("Mul", before("Mul", h, np.float32(0.5)), gate)
        lead = emit.slice(emit("Shape", layer.input), 0, 0, -1)
        editor.replace(made[-1], after("Reshape", y, emit("Concat", lead, [width], axis=0)))


def _around(erf: ir.Node) -> tuple[ir.Value | None, list[ir.Value]]:
    """Return x and the tensors made, the result last, of 0.5 * x * (1 + Erf(x / √2))."""
    argument, nothing = inputs_of(erf)[0], (None, list[ir.Value]())
    scaled, add = scaling(argument.producer()), only_user(erf.outputs[0])
    if (
        not scaled
        or not math.isclose(scaled[1], _ROOT_HALF, rel_tol=1e-6)
        or not only_user(argument)
    ):
        return nothing
    one = (
        constant(add.inputs[add.inputs[0] is erf.outputs[0]]) if add and op(add) == "Add" else None
    )
    if not add or one is None or one.size != 1 or one != 1:
        return nothing
    x, made, factor, has_x = scaled[0], [argument, erf.outputs[0], add.outputs[0]], 1.0, False
    while not (has_x and factor == 0.5):
        user = only_user(made[-1])
        if user and (found := scaling(user)):
            factor *= found[1]
        elif user and op(user) == "Mul" and not has_x:
            other, has_x = user.inputs[user.inputs[0] is made[-1]], True
            if other is not x:
                found = scaling(other.producer()) if other and only_user(other) else None
                if not other or not found or found[0] is not x:
                    return nothing
                factor *= found[1]
                made.insert(0, other)
        else:
            return nothing
        made.append(user.outputs[0])
    return x, made
