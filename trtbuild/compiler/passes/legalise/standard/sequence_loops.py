"""Unroll a Loop that reads or fills a sequence, if the number of its trips is settled."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.dependence import is_counted
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import all_nodes, reads, subgraphs

_MOST_NODES = 20_000


def _has_sequences(place: Place) -> bool:
    values = (*reads(place.node), *place.node.outputs)
    return any(isinstance(value.type, ir.SequenceType) for value in values)


def _unrolled(place: Place, emit: Emitter) -> Results:
    expect(place.input(0) and is_counted(place.node), "its condition may end it")
    trips, (body,) = place.number(0, "trip count"), subgraphs(place.node)
    size = trips * sum(1 for _ in all_nodes(body))
    expect(0 < size <= _MOST_NODES, f"it would unroll into {size} nodes")
    state, steps, true = list(place.node.inputs[2:]), [], emit.value(np.array(True))
    for trip in range(trips):
        _, *results = emit.inline(body, emit.value(trip), true, *state)
        state[:] = results[: len(state)]
        steps.append([emit("Unsqueeze", step, [0]) for step in results[len(state) :]])
    return [*state, *(emit("Concat", *column, axis=0) for column in zip(*steps, strict=True))]


REWRITE = Rewrite("Loop", _unrolled, _has_sequences, opset=13)
