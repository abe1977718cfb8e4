"""An operator of ours as a step."""

from __future__ import annotations

import io

import numpy as np

from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.segments import KernelSegment
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Stream
from trtbuild.plugins import catalogue, tuning
from trtbuild.plugins.kernel import Kernel
from trtbuild.plugins.spec import INT32, Tensor, plan_outputs
from trtbuild.progress import Progress
from trtbuild.runtime.memory import SCRATCH, Memory
from trtbuild.runtime.steps import Call, HostSizes


def prepare_kernels(manifest: Manifest, progress: Progress) -> None:
    """Compile and time, in the current context, what the engine's commonest shapes need."""
    problems: list[tuning.Problem] = []
    for use in manifest.kernels or ():
        operator = catalogue.create(use.operator, use.attributes)
        inputs, outputs = (
            [Tensor(spec.static_shape() or (), np.dtype(spec.dtype)) for spec in side]
            for side in (use.inputs, use.outputs)
        )
        problems.append((operator, inputs, outputs))
    tuning.prepare(problems, progress)


class KernelStep:
    def __init__(self, segment: KernelSegment, data: bytes) -> None:
        self.operator = catalogue.create(segment.operator, segment.attributes)
        self.operands = [(spec.name, np.dtype(spec.dtype)) for spec in segment.operands]
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            self.constants = {
                self.operands[int(n)][0]: DeviceArray.upload(arrays[n]) for n in arrays
            }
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


class KernelBinding:
    capturable = True
    _kernel: Kernel

    def __init__(self, step: KernelStep) -> None:
        self._step = step

    def prepare(self, call: Call, memory: Memory) -> None:
        step = self._step
        shapes = call.shapes | {name: array.shape for name, array in step.constants.items()}
        inputs = [Tensor(shapes[name], dtype) for name, dtype in step.operands]
        outputs = plan_outputs(step.operator, inputs, step.shape_values.at(call))
        self._kernel = Kernel(
            step.operator, inputs, outputs, tuning.fastest((step.operator, inputs, outputs))
        )
        for name, tensor in zip(step.outputs, outputs, strict=True):
            call.shapes[name] = tensor.shape
            memory.reserve(name, tensor.nbytes)
        memory.reserve(SCRATCH, self._kernel.workspace)

    def enqueue(self, memory: Memory, stream: Stream) -> None:
        step = self._step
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
