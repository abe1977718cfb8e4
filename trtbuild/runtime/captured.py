"""A run of steps with no wait for the host, replayed as one CUDA graph for each set of shapes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from trtbuild.artifact.segments import Segment
from trtbuild.errors import MachineError
from trtbuild.gpu.driver import Graph, Stream
from trtbuild.runtime import host_memory, marks
from trtbuild.runtime.graph_cache import GraphCache, Key
from trtbuild.runtime.steps import Binding, Call, Step
from trtbuild.runtime.tensors import Tensors
from trtbuild.shapes.ranges import Shape

log = logging.getLogger(__name__)


@dataclass
class _CapturedGraph:
    """A graph holds its contexts' state, so each cached graph has contexts of its own."""

    bindings: list[Binding]
    profile: int
    shapes: dict[str, Shape] = field(default_factory=dict)
    graph: Graph | None = None
    generation: int = -1
    """Of the memory when the entry last ran."""


class GraphStage:
    def __init__(self, steps: Mapping[Step, Segment], tensors: Tensors, capacity: int) -> None:
        self._steps = steps
        self._tensors, self._memory = tensors, tensors.memory
        self._capture = Stream(blocking=False) if capacity else None
        self._cache = GraphCache[_CapturedGraph](max(capacity, 1))
        self._residue = host_memory.Residue()
        self._made = [name for step in steps for name in step.outputs]
        self._inputs = list({n: 0 for step in steps for n in step.inputs if n not in self._made})
        self._host_inputs = [name for step in steps for name in step.host_inputs]

    @property
    def graphs(self) -> int:
        return sum(entry.graph is not None for entry in self._cache.held.values())

    @property
    def bindings(self) -> list[Binding]:
        """Those of every shape that it holds."""
        return [binding for entry in self._cache.held.values() for binding in entry.bindings]

    def run(self, call: Call) -> None:
        """Run the steps. A shape's first call is plain, as TensorRT needs; the next captures."""
        if self._host_inputs:
            self._tensors.fetch(self._host_inputs, call)
        shapes = [call.shapes[name] for name in self._inputs]
        contents = [call.contents[name].tobytes() for name in self._host_inputs]
        loans = self._memory.loans  # A graph holds their addresses.
        lent = [(home, loan.pointer) for home, loan in loans.items()] if loans else ()
        key = call.profile, (*shapes, *contents, *(lent if self._capture else ()))
        if (entry := self._cache.find(key)) is not None:
            call.shapes.update(entry.shapes)
            self._launch(entry, call)
            return
        if self._residue.is_due(key):
            self._compact()
        with self._residue.counting(key):
            entry = self._cache.held[key] = self._prepare(key, call)
            self._launch(entry, call)

    def _launch(self, entry: _CapturedGraph, call: Call) -> None:
        memory, is_watched = self._memory, marks.WATCHER.get() is not None
        if entry.generation != memory.generation:
            entry.graph, entry.generation = None, memory.generation
        elif entry.graph is None and not is_watched:
            entry.graph = self._record(entry)
        if entry.graph is None or is_watched:
            self._enqueue(entry, memory.stream)
        else:
            with marks.nvtx_range("CUDA graph"):
                entry.graph.launch(memory.stream)
        entry.bindings[-1].finish(call, memory)

    def _prepare(self, key: Key, call: Call) -> _CapturedGraph:
        bindings = self._evict(key) or [step.bind() for step in self._steps]
        for binding in bindings:
            binding.prepare(call, self._memory)
        return _CapturedGraph(
            bindings, call.profile, {n: call.shapes[n] for n in self._made if n in call.shapes}
        )

    def _evict(self, key: Key) -> list[Binding] | None:
        """Make room, and return the freed contexts if they have this call's profile."""
        if (old := self._cache.make_room(key)) is None:
            return None
        self._memory.wait()  # Its graph and contexts may still be at work.
        old.graph = None
        return old.bindings if old.profile == key[0] else None

    def _compact(self) -> None:
        log.info(
            "new shapes have taken %d MiB of host memory, so kernels are loaded again to free it",
            self._residue.bytes >> 20,
        )
        self._memory.wait()
        self._cache.held.clear()
        for step in self._steps:
            step.compact()
        host_memory.trim()
        self._residue.bytes = 0

    def _enqueue(self, entry: _CapturedGraph, stream: Stream) -> None:
        for segment, binding in zip(self._steps.values(), entry.bindings, strict=True):
            with marks.around(segment):
                binding.enqueue(self._memory, stream)

    def _record(self, entry: _CapturedGraph) -> Graph | None:
        stream = self._capture
        if stream is None or not all(binding.capturable for binding in entry.bindings):
            return None
        try:
            return Graph(stream, lambda: self._enqueue(entry, stream))
        except MachineError as error:
            log.warning("running without CUDA graphs, as capture failed: %s", error.message)
            self._capture = None
            return None

    def close(self) -> None:
        self._cache.held.clear()
        for step in self._steps:
            step.close()
