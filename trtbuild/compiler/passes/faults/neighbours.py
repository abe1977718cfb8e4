"""Nodes that a back end builds, but not in one plan with certain others."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.artifact.backends import Backend
from trtbuild.model.dependence import reads_contents
from trtbuild.model.structure import op, reads


def needing_a_later_plan(graph: ir.Graph, target: Backend) -> list[ir.Node]:
    """Return each first Resize after a recurrent layer, on which TensorRT-RTX's builder fails."""
    found, recurrent = [], set[ir.Value]()
    for node in graph if target.is_rtx else ():
        follows = reads_contents(node) and not recurrent.isdisjoint(reads(node))
        if follows and op(node) == "Resize":
            found.append(node)
        elif follows or op(node) in ("RNN", "GRU", "LSTM"):
            recurrent.update(node.outputs)
    return found
