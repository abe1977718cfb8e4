"""Keep the rounding of opset 10's nearest Resize, which is upwards where it shrinks."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.unit import Unit
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, constant, op


def _rounds_up(node: ir.Node) -> bool:
    scales = constant(node.inputs[1])
    if scales is None or node.attributes.get_string("mode", "nearest") != "nearest":
        return False
    return bool(((scales < 1) & (np.frexp(scales)[0] != 0.5)).any())


def _in_two_steps(place: Place, emit: Emitter) -> Results:
    x, scales = place.x, np.asarray(constant(place.input(2)))
    for part, rounding in ((np.minimum(scales, 1), "ceil"), (np.maximum(scales, 1), "floor")):
        if (part != 1).any():
            (x,) = place.again(emit, x, place.input(1), part, nearest_mode=rounding)
    return [x]


def rewrite_for(unit: Unit) -> Rewrite:
    """Return the rewrite. Its nodes are found now, as ONNX's converter makes them round down."""
    is_old = unit.model.opset_imports.get("") == 10
    nodes = (node for node in all_nodes(unit.model.graph) if is_old and op(node) == "Resize")
    pending = {node.outputs[0].name for node in nodes if _rounds_up(node)}

    def make(place: Place, emit: Emitter) -> Results:
        pending.discard(place.node.outputs[0].name)
        return _in_two_steps(place, emit)

    return Rewrite("Resize", make, lambda place: place.node.outputs[0].name in pending, opset=11)
