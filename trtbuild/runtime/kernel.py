"""An operator of ours as a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtbuild.artifact.segments import KernelSegment
from trtbuild.gpu.driver import Stream
from trtbuild.plugins import catalogue, tuning
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.kernel import Kernel
from trtbuild.plugins.spec import INT32, Tensor, plan_outputs, scratch_offsets
from trtbuild.runtime.memory import SCRATCH, Memory
from trtbuild.runtime.shared import Shared
from trtbuild.runtime.steps import Call, HostSizes
from trtbuild.runtime.warming import cold_inputs
from trtbuild.shapes.ranges import Shape

_MOST_CHOICES = 4096


class KernelStep:
    def __init__(self, segment: KernelSegment, data: bytes, shared: Shared) -> None:
        self.operator = catalogue.create(segment.operator, segment.attributes)
        self.operands = [(spec.name, np.dtype(spec.dtype)) for spec in segment.operands]
        self.shared, weights = shared, shared.weights(segment, data)
        self.constants = {self.operands[n][0]: array for n, array in weights.items()}
        self.names = [name for name, _ in self.operands]
        self.cold = cold_inputs(sorted(weights), shared.size)
        self.kind = repr((self.operator, [spec.dtype for spec in segment.operands], self.cold))
        self.shape_values = HostSizes(segment.shape_values or [])
        self.inputs = [*(segment.inputs or ()), *self.shape_values.shapes_read]
        self.host_inputs = self.shape_values.contents_read
        self.outputs = {spec.name: np.dtype(spec.dtype) for spec in segment.outputs or ()}
        self.waits = bool(self.operator.counted)

    def choose(self, shapes: Sequence[Shape], values: Sequence[Sequence[int]]) -> Choice:
        inputs = [Tensor(shape, x[1]) for shape, x in zip(shapes, self.operands, strict=True)]
        outputs = plan_outputs(self.operator, inputs, values)
        problem = tuning.Problem(self.operator, inputs, outputs, self.cold)
        self.shared.wanted[program := tuning.quickly(problem)] = None
        return Choice(
            problem, program, scratch_offsets(self.operator.workspace(inputs, outputs))[-1]
        )

    def bind(self) -> KernelBinding:
        return KernelBinding(self)

    def compact(self) -> None:
        """Do nothing, as its compiled kernels are small, and serve every shape."""

    def close(self) -> None:
        self.constants.clear()
        self.shared.close()


class Choice(NamedTuple):
    """What follows from an operator's input shapes, and so serves each layer that has the same."""

    problem: tuning.Problem
    program: Program
    workspace: int


class KernelBinding:
    capturable = True

    def __init__(self, step: KernelStep) -> None:
        self._step = step
        self._choice: Choice | None = None
        self._kernel: Kernel | None = None

    @property
    def choice(self) -> Choice:
        assert self._choice is not None
        return self._choice

    def use(self, program: Program) -> None:
        """Run another of its problem's variants, until it is prepared again."""
        self._choice, self._kernel = self.choice._replace(program=program), None

    def prepare(self, call: Call, memory: Memory) -> None:
        """Choose its program. That is compiled only once all the stage's steps have chosen."""
        step, known = self._step, self._step.shared.choices
        shapes = [
            (step.constants[n].shape if n in step.constants else call.shapes[n]) for n in step.names
        ]
        values = step.shape_values.at(call)
        if (key := (step.kind, *shapes, *map(tuple, values))) not in known:
            if len(known) >= _MOST_CHOICES:
                known.clear()
            known[key] = step.choose(shapes, values)
        choice: Choice = known[key]
        if choice is not self._choice:
            self._choice, self._kernel = choice, None
        for name, tensor in zip(step.outputs, choice.problem.outputs, strict=True):
            call.shapes[name] = tensor.shape
            memory.reserve(name, tensor.nbytes)
        memory.reserve(SCRATCH, choice.workspace)

    def enqueue(self, memory: Memory, stream: Stream) -> None:
        step = self._step
        if self._kernel is None:
            if wanted := step.shared.wanted:
                step.shared.wanted = {}
                tuning.compile_all(wanted)
            self._kernel = Kernel(*self.choice.problem[:3], self.choice.program)
        inputs = [(step.constants.get(name) or memory.buffer(name)).pointer for name in step.names]
        outputs = [memory.buffer(name).pointer for name in step.outputs]
        self._kernel(inputs, outputs, memory.buffer(SCRATCH).pointer, stream.handle)

    def finish(self, call: Call, memory: Memory) -> None:
        names = list(self._step.outputs)
        for sized, count in self._step.operator.counted.items():
            (rows,) = memory.fetch({names[count]: memory.view(names[count], (), INT32)}).values()
            call.shapes[names[sized]] = (int(rows), *call.shapes[names[sized]][1:])
