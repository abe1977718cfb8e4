"""Fill a ConstantOfShape of small integers in their carrier."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.compiler.passes.legalise.types.carriers import carrier, is_small, restored
from trtbuild.model.emit import Emitter


def _in_its_carrier(place: Place, emit: Emitter) -> Results:
    fill = place.attribute("value")
    wide = ir.tensor(fill.numpy().astype(carrier(fill.dtype).numpy()))
    return [restored(emit, emit("ConstantOfShape", place.x, value=wide), fill.dtype)]


REWRITE = Rewrite("ConstantOfShape", _in_its_carrier, lambda place: is_small(place.node.outputs[0]))
