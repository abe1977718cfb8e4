"""Read an LSTM's or a GRU's settings and weights, and arrange them as our operators take them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import between, expect, inputs_of, region, source
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.model.dependence import RANDOM
from trtbuild.model.structure import constant, input_at, op, reads
from trtbuild.plugins.recurrent.cells import Gru, Lstm
from trtbuild.plugins.recurrent.layer import LARGEST, Layer, pitch
from trtbuild.plugins.spec import ALL_FLOATS
from trtbuild.shapes.feeds import Array

_KEEP_ZEROS = RESHAPES | {"Slice", "Split", "Gather", "Expand", "Tile", "Transpose", "Cast"}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}


def is_zero(value: ir.Value | None) -> bool:
    """Return whether an input is left out, or is all zeros whatever its shape."""
    if value is None:
        return True
    value = source(value, _KEEP_ZEROS)
    if (node := value.producer()) and op(node) == "Concat":
        return all(map(is_zero, inputs_of(node)))
    if node and op(node) == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    return (array := constant(value)) is not None and not array.any()


def layer_of(node: ir.Node) -> Layer:
    """Return our operator for a node's cell and direction."""
    direction = node.attributes.get_string("direction", "forward")
    if op(node) == "LSTM":
        return Lstm(direction)
    return Gru(direction, linear_before_reset=bool(node.attributes.get_int("linear_before_reset")))


def expect_plain(node: ir.Node, layer: Layer) -> None:
    """Require the arithmetic that our kernels have."""
    given = node.attributes
    usual = _ACTIVATIONS[op(node)] * layer.directions
    names = [name.lower() for name in given.get_strings("activations", usual)]
    expect(names == usual, "its activations are not sigmoid and tanh")
    expect("clip" not in given, "it clips its gates")
    expect(not given.get_int("input_forget"), "its input and forget gates are coupled")
    expect(is_zero(input_at(node, 7)), "it has peepholes")


def _settled(model: ir.Model, value: ir.Value) -> Array:
    """Return weights that are constant, or made from constants, as when gates are reordered."""
    if (array := constant(value)) is not None:
        return array
    nodes = between(model, (), value)
    is_fed = any(v.is_graph_input() for v in (value, *(v for node in nodes for v in reads(node))))
    expect(not is_fed and RANDOM.isdisjoint(map(op, nodes)), "its weights are not constant")
    return region(model, (), value)([])


def weights_of(model: ir.Model, node: ir.Node, layer: Layer) -> tuple[Array, Array, Array]:
    """Return the matrix and the bias that make the operator's x, and its recurrent weights."""
    w, r, *bias = (_settled(model, value) for value in node.inputs[1:4] if value)
    expect(w.dtype.name in ALL_FLOATS, f"it is in {w.dtype.name}")
    hidden, count = r.shape[-1], layer.directions
    expect(0 < hidden <= LARGEST, f"it has over {LARGEST} units")
    shape = count, layer.gates * hidden
    fits = w.shape[:-1] == r.shape[:-1] == shape
    expect(fits and all(b.shape == (count, 2 * shape[1]) for b in bias), "its weights do not fit")
    matrix = w.reshape(count, layer.gates, hidden, -1)
    both = bias[0].astype(np.float32) if bias else np.zeros((count, 2 * shape[1]), np.float32)
    of_x, of_h = both.reshape(count, 2, layer.gates, hidden).swapaxes(0, 1)
    sums = of_x + of_h
    if isinstance(layer, Gru):
        matrix = np.insert(matrix, 2, 0, axis=1)
        sums = np.concatenate([sums[:, :2], of_h[:, 2:], of_x[:, 2:]], axis=1)
    return (
        np.ascontiguousarray(matrix.transpose(3, 0, 2, 1)).reshape(-1, count * hidden * 4),
        sums.swapaxes(1, 2).astype(w.dtype).ravel(),
        np.concatenate([r, np.zeros((*shape, pitch(hidden) - hidden), r.dtype)], axis=2),
    )
