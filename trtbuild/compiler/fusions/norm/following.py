"""What a norm can do of the nodes after it: an activation and a Cast, with views between."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import is_private, users
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.fusions.norm.spellings import FLOAT_TYPES
from trtbuild.model.edit import Editor
from trtbuild.model.structure import op
from trtbuild.plugins.norm.rows import PLAIN_ACTIVATIONS


@dataclass
class Following:
    result: ir.Value
    activation: str = "identity"
    steps: list[tuple[ir.Value, bool]] = field(default_factory=list)
    """The tensors on the way to `result`, each with whether it is a view of the one before."""

    def bypass(self, value: ir.Value, editor: Editor) -> None:
        """Leave only the views, now that the norm's `value` is activated and converted."""
        value.type = dtype = self.result.type
        for step, is_view in self.steps:
            step.type = dtype
            if is_view:
                value = step
            else:
                editor.replace(step, value)


def following(value: ir.Value) -> Following:
    """Return the longest such run of nodes that alone read it."""
    found, views = Following(value), list[tuple[ir.Value, bool]]()
    while True:
        activation = activation_of(value) if found.activation == "identity" else None
        user = users(value)[0] if is_private(value) else None
        if activation and activation.name in PLAIN_ACTIVATIONS:
            found.activation, value = activation.name, activation.result
        elif user is None or user.graph is not value.graph:
            return found
        elif op(user) in RESHAPES:
            views.append((value := user.outputs[0], True))
            continue
        elif op(user) == "Cast" and user.outputs[0].dtype in FLOAT_TYPES:
            value = user.outputs[0]
        else:
            return found
        found.result, found.steps, views = value, [*found.steps, *views, (value, False)], []
