"""Tests and remedies for the faults in loops, recurrent layers and NMS."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, inputs_of, source
from trtbuild.compiler.passes.faults.arithmetic import Results
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.model.dependence import has_scan_outputs, is_counted
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import input_at, op

_UNITS = 8


def scans_and_may_stop(site: Site) -> bool:
    return has_scan_outputs(site.node) and not is_counted(site.node)


def lacks_a_condition(site: Site) -> bool:
    return site.input(1) is None


def true_at_first(site: Site, emit: Emitter) -> Results:
    site.node.replace_input_with(1, emit.value(np.array(True)))
    return site.node.outputs


def has_few_units(site: Site) -> bool:
    return bool(site.attribute("hidden_size", _UNITS) < _UNITS)


def more_units(site: Site, emit: Emitter) -> Results:
    """Add units with no weights, in or out, which the real ones therefore do not notice."""
    size, gates = site.attribute("hidden_size"), 3 if site.node.op_type == "GRU" else 4
    inputs, more = list(site.node.inputs), _UNITS - size
    for index, value in enumerate(inputs):
        if value and index in (1, 2):  # Weights: [directions, gates * units, inputs or units].
            parts = emit.reshape(value, 0, gates, size, -1)
            parts = emit("Pad", parts, [0] * 6 + [more, more * (index == 2)])
            inputs[index] = emit.reshape(parts, 0, gates * _UNITS, -1)
        elif value and index in (3, 7):  # Biases and peepholes.
            parts = emit("Pad", emit.reshape(value, 0, -1, size), [0] * 5 + [more])
            inputs[index] = emit.reshape(parts, 0, -1)
        elif value and index in (5, 6):  # States.
            inputs[index] = emit("Pad", value, [0] * 5 + [more])
    results = site.again(emit, *inputs, hidden_size=_UNITS)
    return [emit.slice(value, -1, 0, size) if value.name else value for value in results]


def lacks_lengths_beside_others(site: Site) -> bool:
    others = (user for user in site.x.consumers() if op(user) == "LSTM")
    return site.input(4) is None and any(input_at(other, 4) for other in others)


def whole_lengths(site: Site, emit: Emitter) -> Results:
    time = site.attribute("layout", 0)
    batch = emit.slice(emit("Shape", site.x), 0, 1 - time, 2 - time)
    lengths = emit.cast(emit("Expand", emit.length(site.x, time), batch), ir.DataType.INT32)
    return site.again(emit, *map(site.input, range(4)), lengths, *site.node.inputs[5:])


def has_lengths_in_16_bits(site: Site) -> bool:
    return site.input(4) is not None and site.dtype.bitwidth == 16


def in_fp32(site: Site, emit: Emitter) -> Results:
    inputs = (
        emit.cast(value, ir.DataType.FLOAT) if value and index != 4 else value
        for index, value in enumerate(site.node.inputs)
    )
    results = site.again(emit, *inputs)
    for value in results:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    return [emit.cast(value, site.dtype) if value.name else value for value in results]


def reads_an_upcast(site: Site) -> bool:
    cast = source(site.x, VIEWS).producer()
    if not cast or op(cast) != "Cast" or site.attribute("direction", "forward") != "forward":
        return False
    given = inputs_of(cast)[0].dtype
    return site.dtype == ir.DataType.FLOAT and given in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def negate_both(site: Site, emit: Emitter) -> Results:
    """Negate the input and its weights, which puts a node after the Cast and changes nothing."""
    negated = (emit("Neg", value) for value in site.node.inputs[:2])
    return site.again(emit, *negated, *site.node.inputs[2:])


def has_no_threshold(site: Site) -> bool:
    return site.input(4) is None


def lowest_threshold(site: Site, emit: Emitter) -> Results:
    limit, iou = site.input(2) or [0], site.input(3) or np.zeros(1, np.float32)
    lowest = np.array([np.finfo(np.float32).min])
    return site.again(emit, site.x, site.input(1), limit, iou, lowest)


def may_have_classes(site: Site) -> bool:
    scores = site.input(1)
    return not scores or scores.shape is None or scores.shape[1] != 1


def one_class_an_image(site: Site, emit: Emitter) -> Results:
    """Make each class an image of its own, as rows come in the order of their images."""
    scores = site.input(1)
    assert scores is not None
    images, classes = (emit.length(scores, axis) for axis in (0, 1))
    owners = emit("Div", emit("Range", 0, emit("Mul", images, classes), 1), classes)
    boxes = emit("Gather", site.x, owners)
    scores = emit("Expand", emit("Flatten", scores, axis=2), [1, 1, 1])
    scores = emit("Transpose", scores, perm=[1, 0, 2])
    scores.shape = ir.Shape([None, 1, None])
    (rows,) = site.again(emit, boxes, scores, *site.node.inputs[2:])
    pair, box = emit.slice(rows, 1, 0, 1), emit.slice(rows, 1, 2, 3)
    image = emit("Div", pair, classes)
    return [emit("Concat", image, emit("Sub", pair, emit("Mul", image, classes)), box, axis=1)]
