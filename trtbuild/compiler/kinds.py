"""Name the regions that `--tune` decides together, such as one layer in each of twelve blocks."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import op


def kind_of(family: str, node: ir.Node, sizes: ShapeAnalysis) -> str:
    """Return a name that no other choice changes, nor another profile: only fixed dims count."""
    weights = [_spelt(v.shape) for v in node.inputs if v and v.is_initializer() and v.shape]
    result = _spelt(sizes.dims.get(node.outputs[0], ()))
    return " ".join([f"{family}:", op(node), *weights, "to", result or "?"])


def _spelt(dims: Iterable[object]) -> str:
    return "x".join(str(dim) if isinstance(dim, int) else "?" for dim in dims)
