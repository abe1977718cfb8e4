"""Replace each LSTM or GRU by one product for all of its inputs, and one kernel for its steps."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.recurrent.operands import expect_plain, is_zero, layer_of, weights_of
from trtbuild.compiler.fusions.recurrent.views import View, unswapped, views_of
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import input_at, stand_for
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.recurrent.tiling import tilings

_H100 = Device(90, 132)
_TENSORRT_STEP = 12.0
"""µs for one step in one direction."""
_SWAP = [1, 0, 2]


@fusion("recurrent", when=lambda unit: unit.nodes("LSTM", "GRU"))
def fuse_recurrent(unit: Unit) -> Iterator[Region]:
    editor, sizes = Editor(unit.model.graph), unit.shapes
    layers = [(node, _is_faster(unit, node, sizes)) for node in unit.nodes("LSTM", "GRU")]
    for node, is_faster in layers:
        yield Region(node, functools.partial(_replace, unit, node, editor, sizes), faster=is_faster)


def _is_faster(unit: Unit, node: ir.Node, sizes: ShapeAnalysis) -> bool:
    x, _, r = (sizes.dims.get(value, ()) for value in inputs_of(node)[:3])
    if not unit.policy.estimates or len(x) != 3 or len(r) != 3:
        return False
    order = -1 if node.attributes.get_int("layout") else 1
    steps, batch, hidden = sizes.at((*x[:2][::order], r[2]), unit.profile, lambda _: 1)
    work = layer_of(node).work(hidden, batch)
    if not (found := tilings(work, _H100)):
        return False
    saved = work.directions * _TENSORRT_STEP - found[0].nanoseconds(work, _H100.processors) / 1000
    return estimate.repays(unit, [node], steps * saved)


def _replace(unit: Unit, node: ir.Node, editor: Editor, sizes: ShapeAnalysis) -> None:
    expect_plain(node, layer := layer_of(node))
    matrix, bias, weights = weights_of(unit.model, node, layer)
    is_batch_first = bool(node.attributes.get_int("layout"))
    x, is_swapped = unswapped(inputs_of(node)[0], unit.spared)
    whole = View(node.outputs[0], tuple("btdh" if is_batch_first else "tdbh"))
    joined = [view for view in views_of(whole, sizes.dims, unit.spared) if view.is_joined]
    rows = joined[-1].axes[:2] if joined else ("t", "b")

    emit = Emitter(editor, node).standing_for(v for v in node.outputs if v.name)

    def swapped(state: ir.Value) -> ir.Value:
        return emit("Transpose", state, perm=_SWAP) if is_batch_first else state

    given = {"x": emit("Add", emit("MatMul", x, matrix), bias), "w": emit.value(weights)}
    if lengths := input_at(node, 4):
        given["l"] = lengths
    for name, state in zip("hc", node.inputs[5:7], strict=False):
        if state and not is_zero(state):
            given[name] = swapped(state)
    layer = dataclasses.replace(
        layer,
        given="".join(given),
        batch_first_x=is_batch_first != is_swapped,
        batch_first_y=rows[0] == "b",
        constant_weights=True,
    )
    y, *states = emit.operator(layer, *given.values())
    for old, new in zip(node.outputs, (y, *states), strict=False):
        if old.name:
            stand_for(new, [old])
    for old, new in zip(node.outputs[1:], states, strict=False):
        if old.name:
            editor.replace(old, swapped(new))
    if not whole.value.name:
        return

    # What nothing reads of these is pruned.
    split = emit.reshape(y, 0, 0, layer.directions, weights.shape[1] // layer.gates)
    axes = *rows, "d", "h"
    order = [*map(axes.index, whole.axes)]
    editor.replace(
        whole.value, emit("Transpose", split, perm=order) if axes != whole.axes else split
    )
    if joined and joined[-1] != whole:
        editor.replace(joined[-1].value, split if "d" in joined[-1].axes else y)
