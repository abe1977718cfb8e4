"""An operator of ours as a step."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from trtbuild.artifact.segments import KernelSegment
from trtbuild.gpu.driver import Stream
from trtbuild.plugins import catalogue, tuning
from trtbuild.plugins.kernel import Kernel
from trtbuild.plugins.spec import INT32, Tensor, plan_outputs, scratch_offsets
from trtbuild.runtime.memory import SCRATCH, Memory
from trtbuild.runtime.shared import Shared
from trtbuild.runtime.steps import Call, HostSizes
from trtbuild.runtime.warming import cold_inputs


class KernelStep:
    def __init__(self, segment: KernelSegment, data: bytes, shared: Shared) -> None:
        self.operator = catalogue.create(segment.operator, segment.attributes)
        self.operands = [(spec.name, np.dtype(spec.dtype)) for spec in segment.operands]
        self.shared, weights = shared, shared.weights(segment, data)
        self.constants = {self.operands[n][0]: array for n, array in weights.items()}
        self.weights = sorted(weights)
        self.shape_values = HostSizes(segment.shape_values or [])
        self.inputs = [*(segment.inputs or ()), *self.shape_values.shapes_read]
        self.host_inputs = self.shape_values.contents_read
        self.outputs = {spec.name: np.dtype(spec.dtype) for spec in segment.outputs or ()}
        self.waits = bool(self.operator.counted)

    def bind(self) -> KernelBinding:
        return KernelBinding(self)

    def compact(self) -> None:
        """Do nothing, as its compiled kernels are small, and serve every shape."""

    def close(self) -> None:
        self.constants.clear()
        self.shared.close()


class KernelBinding:
    capturable = True
    _kernel: Kernel | None
    _make: Callable[[], Kernel]

    def __init__(self, step: KernelStep) -> None:
        self._step = step

    def prepare(self, call: Call, memory: Memory) -> None:
        """Choose its program. That is compiled only once all the stage's steps have chosen."""
        step, constants = self._step, self._step.constants
        inputs = [
            Tensor(constants[name].shape if name in constants else call.shapes[name], dtype)
            for name, dtype in step.operands
        ]
        operator, cold = step.operator, cold_inputs(step.weights, step.shared.size)
        outputs = plan_outputs(operator, inputs, step.shape_values.at(call))
        program = tuning.quickly(tuning.Problem(operator, inputs, outputs, cold))
        step.shared.wanted[program] = None
        self._kernel = None
        self._make = functools.partial(Kernel, operator, inputs, outputs, program)
        for name, tensor in zip(step.outputs, outputs, strict=True):
            call.shapes[name] = tensor.shape
            memory.reserve(name, tensor.nbytes)
        memory.reserve(SCRATCH, scratch_offsets(operator.workspace(inputs, outputs))[-1])

    def enqueue(self, memory: Memory, stream: Stream) -> None:
        step = self._step
        if self._kernel is None:
            if wanted := step.shared.wanted:
                step.shared.wanted = {}
                tuning.compile_all(wanted)
            self._kernel = self._make()
        inputs = [
            (step.constants.get(name) or memory.buffer(name)).pointer for name, _ in step.operands
        ]
        outputs = [memory.buffer(name).pointer for name in step.outputs]
        self._kernel(inputs, outputs, memory.buffer(SCRATCH).pointer, stream.handle)

    def finish(self, call: Call, memory: Memory) -> None:
        names = list(self._step.outputs)
        for sized, count in self._step.operator.counted.items():
            (rows,) = memory.fetch({names[count]: memory.view(names[count], (), INT32)}).values()
            call.shapes[names[sized]] = (int(rows), *call.shapes[names[sized]][1:])
