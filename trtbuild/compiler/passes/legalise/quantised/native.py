"""Whether TensorRT takes a model's Q/DQ nodes as they are, and so runs it on integer kernels."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.artifact.backends import Backend
from trtbuild.compiler.passes.legalise.quantised.qdq import level_type
from trtbuild.compiler.unit import Unit
from trtbuild.model.structure import all_nodes, constant, input_at, op
from trtbuild.plugins.quantised.rounding import Quantise
from trtbuild.plugins.spec import DOMAIN

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_TYPES = {ir.DataType.INT8, ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1}


def miscomputes_quantised(backend: Backend) -> bool:
    """Return whether on sm_90 its INT8 and FP8 products give NaN, or do not build."""
    return backend.is_rtx and backend.release < (1, 7)


def is_native(unit: Unit) -> bool:
    """Return whether all of them are symmetric, of TensorRT's types, and in pairs or on weights.

    Those that are left between kernels of ours are not, as each would need a plan.
    """
    nodes = [node for node in all_nodes(unit.model.graph) if node.op_type in _PAIR]
    if any(node.domain == "trt" for node in all_nodes(unit.model.graph)):
        return True  # It was quantised for TensorRT, with operators that only TensorRT has.
    if miscomputes_quantised(unit.backend) or unit.has(f"{DOMAIN}.{Quantise.name()}"):
        return not nodes
    return all(map(_is_native, nodes))


def _is_native(node: ir.Node) -> bool:
    x, dtype, scale = node.inputs[0], level_type(node), constant(node.inputs[1])
    is_weight = constant(x) is not None
    if node.domain or x is None or scale is None:
        return False
    if dtype == ir.DataType.INT32:
        return is_weight  # A bias, which is folded.
    if (given := input_at(node, 2)) and ((zero := constant(given)) is None or zero.any()):
        return False
    if dtype not in _TYPES or not (scale > 0).all():
        return False
    is_blocked = bool(node.attributes.get_int("block_size", 0))
    if is_blocked != (dtype.bitwidth == 4) or not (is_weight or scale.size == 1):
        return False
    if op(node) == "DequantizeLinear":
        return is_weight or op(x.producer()) == "QuantizeLinear"
    result = node.outputs[0]
    is_paired = all(op(user) == "DequantizeLinear" for user in result.consumers())
    return is_paired and not result.is_graph_output()
