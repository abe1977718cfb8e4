"""A view as a step, which does nothing on the GPU if its two tensors share a buffer."""

from __future__ import annotations

import numpy as np

from trtbuild.artifact.segments import KernelSegment
from trtbuild.gpu.driver import Stream
from trtbuild.plugins.elementwise.view import View
from trtbuild.plugins.spec import Tensor, plan_outputs
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.steps import Call, HostSizes


class ViewStep:
    waits = False

    def __init__(self, segment: KernelSegment) -> None:
        (self.source,), (self.result,) = segment.operands, segment.outputs or []
        self.dims = HostSizes(segment.shape_values or [[]])
        self.inputs = [*(segment.inputs or ()), *self.dims.shapes_read]
        self.host_inputs = self.dims.contents_read
        self.outputs = {self.result.name: np.dtype(self.result.dtype)}

    def bind(self) -> ViewBinding:
        return ViewBinding(self)

    def compact(self) -> None:
        """Do nothing, as it holds no memory."""

    def close(self) -> None:
        """Do nothing, as it holds no memory."""


class ViewBinding:
    capturable = True

    def __init__(self, step: ViewStep) -> None:
        self._step, self._bytes = step, 0

    def prepare(self, call: Call, memory: Memory) -> None:
        step = self._step
        given = Tensor(call.shapes[step.source.name], np.dtype(step.source.dtype))
        (made,) = plan_outputs(View(), [given], step.dims.at(call))
        call.shapes[step.result.name], self._bytes = made.shape, made.nbytes
        memory.reserve(step.result.name, made.nbytes)

    def enqueue(self, memory: Memory, stream: Stream) -> None:
        target = memory.buffer(self._step.result.name).pointer
        if target != (source := memory.buffer(self._step.source.name).pointer):
            stream.copy(target, source, self._bytes)

    def finish(self, call: Call, memory: Memory) -> None:
        """Do nothing, as its shape was known."""
