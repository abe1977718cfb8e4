"""Make a scan output of a list to which a Loop appends at each trip, and which is then stacked."""

from __future__ import annotations

from trtbuild.compiler.analysis.matching import (
    inputs_of,
    only_user,
    source,
)
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op, subgraphs


def _stacked(place: Place) -> int | None:
    """Return which of its states is such a list. Stacking shows that the shapes are equal."""
    (body,) = subgraphs(place.node)
    for index, first in enumerate(place.node.inputs[2:]):
        result, end = place.node.outputs[index], body.outputs[1 + index]
        insert = only_user(body.inputs[2 + index])
        if not (first and op(first.producer()) == "SequenceEmpty" and insert):
            continue
        is_append = op(insert) == "SequenceInsert" and len(inputs_of(insert)) == 2
        is_append &= source(end, ["Identity"]) is insert.outputs[0]
        is_append &= all(op(user) == "Identity" for user in insert.outputs[0].consumers())
        if is_append and all(user.attributes.get_int("new_axis") for user in result.consumers()):
            return index
    return None


def _as_scan_output(place: Place, emit: Emitter) -> Results:
    node, index = place.node, _stacked(place) or 0
    body = subgraphs(node)[0].clone(allow_outer_scope_values=True)
    (insert,) = body.inputs[2 + index].consumers()
    body.append(step := emit.editor.node("Identity", insert.inputs[1:2], f"{insert.name}/step"))
    insert.replace_input_with(0, None)
    body.inputs.pop(2 + index)
    body.outputs.pop(1 + index)
    body.outputs.append(step.outputs[0])
    inputs = [*node.inputs[: 2 + index], *node.inputs[3 + index :]]
    *results, steps = emit.many("Loop", len(node.outputs), *inputs, body=body)
    results.insert(index, emit("SplitToSequence", steps, keepdims=0))
    return results


REWRITE = Rewrite(
    "Loop", _as_scan_output, lambda place: _stacked(place) is not None and place.settled(0) is None
)
