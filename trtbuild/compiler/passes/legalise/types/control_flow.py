"""Pass small integers out of an If, and around a Loop, in their carriers."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import carried, carrier, is_small, restored
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import subgraphs


def _in_carriers(place: Place, emit: Emitter) -> Results:
    node, editor = place.node, emit.editor
    for index, value in enumerate(node.inputs):
        node.replace_input_with(index, value and carried(emit, value))
    for body in subgraphs(node):
        for value in filter(is_small, body.inputs):
            dtype, uses = value.dtype or ir.DataType.UINT8, value.uses()
            narrow = restored(Emitter(editor, body[0]), value, dtype)
            for user, index in uses:
                user.replace_input_with(index, narrow)
        for index, value in enumerate(body.outputs):
            if value.dtype and is_small(value):
                body.append(cast := editor.cast(value, carrier(value.dtype)))
                body.outputs[index] = cast.outputs[0]
    for value in filter(is_small, node.outputs):
        editor.compute_as(value, carrier(value.dtype or ir.DataType.UINT8))
    return node.outputs


def _passes_small_integers(place: Place) -> bool:
    return any(map(is_small, place.node.outputs)) and all(map(len, subgraphs(place.node)))


REWRITE = Rewrite("If Loop Scan", _in_carriers, _passes_small_integers)
