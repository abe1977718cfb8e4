"""How far a model's own answers move under rounding.

In a quantised one, a value that is rounded otherwise may take the next level, which moves others to
theirs. In a deep one that grows to much of the error of quantising it at all, on any device.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.model.edit import Editor, clone
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, constant
from trtbuild.shapes.feeds import Feed

_NOISE = 2.0**-11
"""What TF32 and FP16 round away."""
_LEAST, _MOST = 0.1, 0.5


def is_quantised(graph: ir.Graph) -> bool:
    """Return whether it rounds activations to levels."""
    return any(_quantises(n) or n.op_type.startswith("QLinear") for n in all_nodes(graph))


def _quantises(node: ir.Node) -> bool:
    is_on_bytes = node.attributes.get_int("accuracy_level") == 4
    return is_on_bytes or node.op_type.startswith(("QuantizeLinear", "DynamicQuantize"))


def shaken(original: ir.Model) -> ir.Model:
    """Return a copy with seeded noise of that size on each tensor that it quantises."""
    model = clone(original)
    editor = Editor(model.graph)
    for seed, node in enumerate([*filter(_quantises, all_nodes(model.graph))], 1):
        x = node.inputs[0]
        if x and x.dtype in (None, ir.DataType.FLOAT) and constant(x) is None:
            emit, ends = Emitter(editor, node), {"low": 1 - _NOISE, "high": 1 + _NOISE}
            noise = emit("RandomUniformLike", x, seed=float(seed), **ends)
            node.replace_input_with(0, emit("Mul", x, noise))
    return model


def quantised_tolerance(spread: float) -> float:
    """Return the error allowed of a model whose answers that noise moves by `spread`."""
    return min(max(round(2 * spread, 2), _LEAST), _MOST)


def nudged(feed: Feed) -> Feed:
    """Return it with each float32 moved to the next one, but for whole numbers, which may count."""
    return {
        name: np.where(x == np.rint(x), x, np.nextafter(x, np.inf)) if x.dtype == np.float32 else x
        for name, x in feed.items()
    }
