"""The test and remedy for one number that is added to a 1-D convolution's result."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.faults.arithmetic import Results
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op
from trtbuild.shapes.feeds import Array


def _number(value: ir.Value) -> tuple[Array, ir.Value | None] | None:
    """Return the one element of which it is made, and the shape that it fills, if it does."""
    node = value.producer()
    if node and op(node) == "ConstantOfShape":
        given = node.attributes.get_tensor("value")
        return np.zeros((), np.float32) if given is None else given.numpy(), node.inputs[0]
    source, shape = node.inputs if node and op(node) == "Expand" else (value, None)
    return None if (array := constant(source)) is None or array.size != 1 else (array, shape)


def _convolution(site: Site) -> int | None:
    """Return which operand is such a result, if the other is one number."""
    for index, value in enumerate(operands := inputs_of(site.node)):
        if op(value.producer()) == "Conv" and _number(operands[1 - index]):
            dims = site.sizes().dims.get(value, ())
            return index if len(dims) == 3 and isinstance(dims[1], int) and dims[1] > 1 else None
    return None


def shifts_a_1d_convolution(site: Site) -> bool:
    return _convolution(site) is not None


def one_number_a_channel(site: Site, emit: Emitter) -> Results:
    operands, index = [*inputs_of(site.node)], _convolution(site) or 0
    dims, found = site.dims(operands[index]), _number(operands[1 - index])
    assert found is not None and isinstance(dims[1], int)
    number, shape = found
    operands[1 - index] = emit.value(np.ones((dims[1], 1), number.dtype) * number)
    result = emit(site.node.op_type, *operands)
    is_whole = shape is None or site.sizes().dims.get(site.node.outputs[0]) == dims
    return [result if is_whole else emit("Expand", result, shape)]
