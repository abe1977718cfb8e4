"""Pass FP8 tensors through views as bytes: ONNX Runtime neither exchanges nor reshapes them."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.model.structure import name_of, op

FLOAT8 = ir.DataType.FLOAT8E4M3FN
_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}


def retype_as_bytes(graph: ir.Graph) -> set[str]:
    """Retype the FP8 inputs and their views, unless they are computed on, and name them."""
    found = [value for value in graph.inputs if value.dtype == FLOAT8]
    for value in found:
        if any(op(user) not in (*_VIEWS, "Shape", "Size") for user in value.consumers()):
            return set()
        found += [user.outputs[0] for user in value.consumers() if op(user) in _VIEWS]
    for value in found:
        value.type = ir.TensorType(ir.DataType.UINT8)
    return {*map(name_of, found)}
