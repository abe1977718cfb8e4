"""Run a model so that it reports every tensor's shape and magnitude, and not the tensor."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.cpu.executor import Executor
from trtbuild.model.bodies import hides_sizes, holds_work
from trtbuild.model.dependence import (
    MAX_SHAPE_TENSOR,
    SIZE_TYPES,
    reads_contents,
    shape_operands,
    size_tensors,
)
from trtbuild.model.edit import Editor, clone, expose
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, ancestors, name_of
from trtbuild.shapes.feeds import Array, Feed
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Range, Ranges, Shape


@dataclass(frozen=True)
class Observation:
    shapes: dict[str, Shape]
    magnitudes: dict[str, float] | None
    """None for made-up data."""
    spans: Ranges = field(default_factory=dict)
    """Of the tensors inside bodies, which run any number of times, and of those that hold sizes."""
    arrays: Feed = field(default_factory=dict)
    """The tensors that were asked for whole."""

    def add(self, inner: Observation) -> None:
        """Take in one run of a body."""
        for name, seen in inner.ranges.items():
            known = self.spans.setdefault(name, seen)
            if len(known.min) == len(seen.min):
                self.spans[name] = known.widened(seen)
        for name, size in (inner.magnitudes or {}).items():
            assert self.magnitudes is not None
            self.magnitudes[name] = max(size, self.magnitudes.get(name, 0.0))

    @property
    def ranges(self) -> Ranges:
        return {name: Range.exactly(shape) for name, shape in self.shapes.items()} | self.spans


class Probe:
    """A model that also gives its tensors' shapes and magnitudes, and the sizes that some hold."""

    def __init__(
        self,
        original: ir.Model,
        jobs: int = 1,
        outer: Probe | None = None,
        whole: Collection[str] = (),
    ) -> None:
        """Load a model, or with `outer` a body of that probe's, which keeps its outputs."""
        model = clone(original)
        infer_types(model)
        graph = model.graph
        self._running: threading.local = outer._running if outer else threading.local()
        sizes = size_tensors(graph)
        if outer:  # Whether these hold sizes shows only once their shapes are known.
            operands = (value for node in all_nodes(graph) for value in shape_operands(node))
            sizing = {*ancestors(operands, reads_contents), *graph.inputs[:1]}  # A Loop's counter.
            sizes += [v for v in graph.inputs if v.dtype in SIZE_TYPES and v in sizing]
        self._sizes = [*map(name_of, sizes)]
        is_typed = all(value.type for node in graph for value in node.outputs if value.uses())
        self._editor = Editor(graph)
        self._shapes: dict[str, str] = {}
        self._extremes: dict[str, list[str]] = {}
        kept = dict.fromkeys([*(graph.outputs if outer else ()), *sizes])
        graph.outputs.clear()
        graph.outputs.extend(kept)
        expose(graph, whole)
        self._whole, nodes = whole, list(graph)
        graph.extend(probe for value in graph.inputs for probe in self._watch(value))
        for node in nodes:
            graph.append(node)  # Moves it after the probes of all that came before.
            graph.extend([probe for value in node.outputs for probe in self._watch(value)])
        self._executor = Executor(
            model,
            literal=True,
            jobs=jobs,
            opens=lambda node: is_typed and (holds_work(node) or hides_sizes(node)),
            start_body=lambda body: Probe(body, jobs, self)._run_body,
        )

    def _watch(self, value: ir.Value) -> list[ir.Node]:
        if not value.name or not isinstance(value.type, ir.TensorType | None):
            return []
        if value.dtype in (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.FLOAT4E2M1):
            return []  # ONNX Runtime has no Shape for these.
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

    def observe(self, feed: Feed, deadline: float | None = None) -> Observation:
        inside = self._running.inside = Observation({}, {})
        seen = self._read(results := feed | self._executor.run(feed, deadline))
        spans = {name: span for name, span in inside.spans.items() if name not in seen.shapes}
        magnitudes = (inside.magnitudes or {}) | (seen.magnitudes or {})
        arrays = {name: results[name] for name in self._whole}
        return Observation(seen.shapes, magnitudes, spans | seen.spans, arrays)

    def _run_body(self, feed: Mapping[str, Array], deadline: float | None) -> Feed:
        results = self._executor.run(feed, deadline)
        self._running.inside.add(self._read(results))
        return results

    def _read(self, results: Feed) -> Observation:
        shapes = {name: tuple(results[probe].tolist()) for name, probe in self._shapes.items()}
        magnitudes = {}
        for name, (low, high) in self._extremes.items():
            if 0 not in shapes[name]:
                magnitude = max(-float(results[low]), float(results[high]))
                # NaN counts as infinite: either way the tensor is not known to fit a reduced type.
                magnitudes[name] = abs(magnitude) if magnitude >= 0 else float("inf")
        spans = {
            name: Range.exactly(shapes[name], Range.exactly(tuple(array.ravel().tolist())))
            for name in self._sizes
            if 0 < (array := results[name]).size <= MAX_SHAPE_TENSOR
            if max(-int(array.min()), int(array.max())) <= LARGEST_DIM
        }
        return Observation(shapes, magnitudes, spans)
