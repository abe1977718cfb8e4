"""A model as the stages before the passes should see it."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.model.structure import all_nodes, op


def spelt_out(model: ir.Model) -> ir.Model:
    """Return it, or if it has ONNX Runtime's own operators, a copy with those rewritten.

    They hide their shapes, and the magnitudes inside them. Some do not run on a CPU.
    """
    own = ("com.microsoft.", "SimplifiedLayerNormalization")
    if not any(op(node).startswith(own) for node in all_nodes(model.graph)):
        return model
    from trtbuild.compiler.passes.legalise.quantised.table import in_plain_onnx  # Slow to import.

    return in_plain_onnx(model)
