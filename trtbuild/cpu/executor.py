"""Run any graph on the CPU."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.cpu.ort import OrtSession
from trtbuild.cpu.rounding import narrow_floats, round_each_node
from trtbuild.model.edit import clone
from trtbuild.model.inference import infer_types
from trtbuild.shapes.feeds import Array, Feed


class Executor:
    def __init__(self, model: ir.Model, *, literal: bool = False) -> None:
        """With `literal`, ONNX Runtime neither fuses nor reorders nodes. `model` is not changed."""
        if narrow_floats(model.graph):
            model, literal = clone(model), True
            infer_types(model)
            round_each_node(model.graph)
        self._session = OrtSession(model, literal=literal)

    def run(self, feed: Mapping[str, Array]) -> Feed:
        return self._session.run(feed)
