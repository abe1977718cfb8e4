"""Run an example through the library's core, from its serialised bytes. This needs a GPU."""

import time
from dataclasses import replace

import pytest

from tests.operators import tensors
from tests.plugins.kernels import Staged, can_compile, poisoned
from tests.plugins.native.nodes import node_of
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Context, Graph, Stream
from trtbuild.plugins.kernel import current_device
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.encoding import encode
from trtbuild.plugins.native.node import describe


def serialised(operator, arrays, *, as_ptx=False):
    described = describe(node_of(operator, arrays), [current_device().architecture])
    target = described.targets[as_ptx]
    if not all(map(can_compile, target.programs)):
        pytest.skip("needs the cutlass extra")
    return encode(described._replace(targets=[target]))


class Native(Staged):
    """`source` is a description, or a kernel to clone."""

    def __init__(self, library, source, operator, arrays):
        self.operator, (self.inputs, self.outputs) = operator, tensors(operator, arrays)
        self.given = [DeviceArray.upload(array) for array in arrays[: len(self.inputs)]]
        self.made = [poisoned(tensor.nbytes) for tensor in self.outputs]
        self.kernel = NativeKernel(library, source)
        pairs = zip((*self.inputs, *self.outputs), (*self.given, *self.made), strict=True)
        self.tensors = [replace(tensor, pointer=x.pointer) for tensor, x in pairs]
        self.workspace = poisoned(self.kernel.workspace(self.tensors))

    def bound(self, stream):
        return self.kernel.bound(self.tensors, self.workspace.pointer, stream.handle)

    def enqueue(self, stream):
        self.kernel.load()  # As TensorRT's onShapeChange does, within any capture.
        self.bound(stream)()


def natively(library, operator, arrays, how="plain"):
    """`how` may also be `captured`, or `ptx`."""
    with Context(0):
        data = serialised(operator, arrays, as_ptx=how == "ptx")
        staged, stream = Native(library, data, operator, arrays), Stream(blocking=False)
        if how == "captured":
            graph = Graph(stream, lambda: staged.enqueue(stream))
            graph.launch(stream)
            graph.launch(stream)
        else:
            staged.enqueue(stream)
        return staged.results(stream)


def host_microseconds(staged, stream, calls=20, rounds=30):
    """The median for one launch or memset, ctypes and the driver included."""
    staged.enqueue(stream)
    steps = staged.kernel.dry_run(current_device(), staged.tensors, staged.workspace.pointer)
    call, times = staged.bound(stream), []
    for _ in range(rounds):
        stream.synchronize()  # A full queue would make the host wait.
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - start)
    stream.synchronize()
    return 1e6 * sorted(times)[rounds // 2] / calls / max(len(steps), 1)
