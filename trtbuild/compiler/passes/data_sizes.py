"""Spell each size that comes from data as one integer, which a bundle can fetch and bound."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import TO_THE_END, slices
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.dependence import known_only_on_the_device, shape_operands
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op

_INT64 = ir.DataType.INT64


def _sized_by_data(unit: Unit) -> list[ir.Node]:
    nodes = unit.nodes("Range", "Slice") if unit.is_bundle else []
    data = known_only_on_the_device(unit.model.graph) if nodes else set()
    return [node for node in nodes if not data.isdisjoint(shape_operands(node))]


@compiler_pass(when=_sized_by_data, opset=12)  # Min and Max take integers.
def count_data_sizes(unit: Unit) -> None:
    editor, sizes = Editor(unit.model.graph), unit.shapes
    for node in _sized_by_data(unit):
        emit, result = Emitter(editor, node), None
        if op(node) == "Range":
            start, _, step = (sizes.constant(value) for value in node.inputs)
            if node.outputs[0].dtype != _INT64 or start != 0 or step != 1:
                result = _counted_range(node, emit)
        elif (x := sizes.operands(node)) and (cuts := slices(x)):
            is_forward = all(isinstance(step, int) and step > 0 for *_, step in cuts)
            result = _gathered_slice(node, cuts, emit) if is_forward else None
        if result is not None:
            editor.take_over(node.outputs[0], result)


def _counted_range(node: ir.Node, emit: Emitter) -> ir.Value | None:
    start, end, step = node.inputs
    if not (start and (dtype := start.dtype)):
        return None
    if dtype.is_floating_point():
        count = emit.cast(emit("Ceil", emit("Div", emit("Sub", end, start), step)), _INT64)
    else:  # Division truncates, which differs from rounding down only below 0.
        reach = emit("Sub", emit("Add", emit("Sub", end, start), step), emit("Sign", step))
        count = emit.cast(emit("Div", reach, step), _INT64)
    positions = emit("Range", 0, emit.reshape(emit("Max", count, 0)), 1)
    return emit("Add", start, emit("Mul", emit.cast(positions, dtype), step))


def _gathered_slice(
    node: ir.Node, cuts: list[tuple[int, object, object, int]], emit: Emitter
) -> ir.Value:
    """Gather the rows instead, so that only their count is fetched, and not their start."""
    result = node.inputs[0]
    assert result is not None
    for index, (axis, *known, step) in enumerate(cuts):
        size, ends = emit.length(result, axis), []
        for given, value in zip(known, node.inputs[1:3], strict=True):
            assert value is not None
            at = emit.cast(emit("Gather", value, index), _INT64)
            at = emit("Where", emit("Less", at, 0), emit("Add", emit("Min", at, 0), size), at)
            ends.append(
                size
                if given in TO_THE_END
                else 0
                if given == 0
                else emit("Min", emit("Max", at, 0), size)
            )
        count = emit("Sub", ends[1], ends[0])
        count = count if step == 1 else emit("Div", emit("Add", count, step - 1), step)
        positions = emit("Range", 0, emit("Min", emit("Max", count, 0), size), 1)
        result = emit(
            "Gather", result, emit("Add", emit("Mul", positions, step), ends[0]), axis=axis
        )
    return result
