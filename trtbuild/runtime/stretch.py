"""A run of steps with no wait for the host, replayed as one CUDA graph for each set of shapes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtbuild.errors import MachineError
from trtbuild.gpu.driver import Graph, Stream
from trtbuild.runtime import host_memory
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.slots import Key, Slots
from trtbuild.runtime.steps import Binding, Call, Step
from trtbuild.shapes.ranges import Shape

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    """A graph holds its contexts' state, so each cached graph has contexts of its own."""

    bindings: list[Binding]
    profile: int
    shapes: dict[str, Shape] = field(default_factory=dict)
    graph: Graph | None = None
    generation: int = -1
    """Of the memory when the slot last ran."""


class Stretch:
    def __init__(self, steps: Sequence[Step], memory: Memory, capacity: int) -> None:
        self._steps = steps
        self._memory = memory
        self._capture = Stream(blocking=False) if capacity else None
        self._slots = Slots[_Slot](max(capacity, 1))
        self._residue = host_memory.Residue()
        self._made = [name for step in steps for name in step.outputs]
        self._inputs = list({n: 0 for step in steps for n in step.inputs if n not in self._made})
        self._host_inputs = [name for step in steps for name in step.host_inputs]

    @property
    def graphs(self) -> int:
        return sum(slot.graph is not None for slot in self._slots.held.values())

    def run(self, call: Call) -> None:
        """A shape's first call is a plain one, which TensorRT needs; its second is captured."""
        shapes = [call.shapes[name] for name in self._inputs]
        contents = [call.contents[name].tobytes() for name in self._host_inputs]
        key = call.profile, (*shapes, *contents)
        if (slot := self._slots.find(key)) is not None:
            call.shapes.update(slot.shapes)
            self._launch(slot, call)
            return
        if self._residue.is_due(key):
            self._compact()
        with self._residue.counting(key):
            slot = self._slots.held[key] = self._prepare(key, call)
            self._launch(slot, call)

    def _launch(self, slot: _Slot, call: Call) -> None:
        memory = self._memory
        if slot.generation != memory.generation:
            slot.graph, slot.generation = None, memory.generation
        elif slot.graph is None:
            slot.graph = self._record(slot)
        if slot.graph is None:
            self._enqueue(slot, memory.stream)
        else:
            slot.graph.launch(memory.stream)
        slot.bindings[-1].finish(call, memory)

    def _prepare(self, key: Key, call: Call) -> _Slot:
        bindings = self._evict(key) or [step.bind() for step in self._steps]
        for binding in bindings:
            binding.prepare(call, self._memory)
        return _Slot(
            bindings, call.profile, {n: call.shapes[n] for n in self._made if n in call.shapes}
        )

    def _evict(self, key: Key) -> list[Binding] | None:
        """A context keeps its profile for good, so that no call pays for a switch."""
        if (old := self._slots.make_room(key)) is None:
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
        self._slots.held.clear()
        for step in self._steps:
            step.compact()
        host_memory.trim()
        self._residue.bytes = 0

    def _enqueue(self, slot: _Slot, stream: Stream) -> None:
        for binding in slot.bindings:
            binding.enqueue(self._memory, stream)

    def _record(self, slot: _Slot) -> Graph | None:
        stream = self._capture
        if stream is None or not all(binding.capturable for binding in slot.bindings):
            return None
        try:
            return Graph(stream, lambda: self._enqueue(slot, stream))
        except MachineError as error:
            log.warning("running without CUDA graphs, as capture failed: %s", error.message)
            self._capture = None
            return None

    def close(self) -> None:
        self._slots.held.clear()
        for step in self._steps:
            step.close()
