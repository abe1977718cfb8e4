"""Run a model so that it reports every tensor's shape and magnitude, and not the tensor."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.cpu.executor import Executor
from trtbuild.model.edit import Editor, clone
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import name_of
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Shape


@dataclass(frozen=True)
class Observation:
    shapes: dict[str, Shape]
    magnitudes: dict[str, float] | None
    """None for made-up data."""


class Probe:
    """A model that also gives the shapes and magnitudes of its main graph's tensors."""

    def __init__(self, original: ir.Model, jobs: int = 1) -> None:
        model = clone(original)
        infer_types(model)
        graph = model.graph
        self._editor = Editor(graph)
        self._shapes: dict[str, str] = {}
        self._extremes: dict[str, list[str]] = {}
        graph.outputs.clear()
        nodes = list(graph)
        graph.extend(probe for value in graph.inputs for probe in self._watch(value))
        for node in nodes:
            graph.append(node)  # Moves it after the probes of all that came before.
            graph.extend([probe for value in node.outputs for probe in self._watch(value)])
        self._executor = Executor(model, literal=True, jobs=jobs)

    def _watch(self, value: ir.Value) -> list[ir.Node]:
        if not value.name or not isinstance(value.type, ir.TensorType | None):
            return []
        make = self._editor.node
        helpers, reports = [], [make("Shape", [value], "shape")]
        self._shapes[value.name] = name_of(reports[0].outputs[0])
        if value.dtype is None or value.dtype.is_floating_point():
            upcast = value
            if value.dtype != ir.DataType.FLOAT:
                helpers.append(self._editor.cast(value, ir.DataType.FLOAT))
                upcast = helpers[0].outputs[0]
            reports += [
                make(op, [upcast], "extreme", keepdims=0) for op in ("ReduceMin", "ReduceMax")
            ]
            self._extremes[value.name] = [name_of(node.outputs[0]) for node in reports[1:]]
        self._editor.graph.outputs.extend(node.outputs[0] for node in reports)
        return helpers + reports

    def observe(self, feed: Feed) -> Observation:
        results = self._executor.run(feed)
        shapes = {name: tuple(results[probe].tolist()) for name, probe in self._shapes.items()}
        magnitudes = {}
        for name, (low, high) in self._extremes.items():
            if 0 not in shapes[name]:
                magnitude = max(-float(results[low]), float(results[high]))
                # NaN counts as infinite: either way the tensor is not known to fit a reduced type.
                magnitudes[name] = abs(magnitude) if magnitude >= 0 else float("inf")
        return Observation(shapes, magnitudes)
