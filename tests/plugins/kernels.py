"""Run an operator's kernel by itself, or through the plugin adapter."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.operators import tensors
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Context, Stream
from trtbuild.plugins import adapter, headers
from trtbuild.plugins.dtypes import tensorrt_name
from trtbuild.plugins.kernel import Kernel, current_device


def poisoned(size):
    return DeviceArray.upload(np.full(size, 0xFE, np.uint8))


def can_compile(program):
    return not program.headers or headers.has_cutlass()


class Staged:
    """Inputs on the device, and outputs and workspace that hold nothing useful."""

    def __init__(self, operator, arrays, program=None):
        self.operator = operator
        self.inputs, self.outputs = tensors(operator, arrays)
        if not can_compile(program or variants(operator, arrays)[0]):
            pytest.skip("needs the cutlass extra")
        self.kernel = Kernel(operator, self.inputs, self.outputs, program)
        self.given = [DeviceArray.upload(array) for array in arrays[: len(self.inputs)]]
        self.made = [poisoned(tensor.nbytes) for tensor in self.outputs]
        self.workspace = poisoned(self.kernel.workspace)
        self.pointers = [[x.pointer for x in side] for side in (self.given, self.made)]

    def enqueue(self, stream):
        self.kernel(*self.pointers, self.workspace.pointer, stream.handle)

    def results(self, stream):
        pairs = zip(self.made, self.outputs, strict=True)
        arrays = [x.download(stream).view(t.dtype).reshape(t.shape) for x, t in pairs]
        for sized, count in self.operator.counted.items():
            arrays[sized] = arrays[sized][: arrays[count]]
        return arrays


def variants(operator, arrays):
    with Context(0):
        return operator.variants(*tensors(operator, arrays), current_device())


def directly(operator, arrays, program=None):
    with Context(0):
        staged, stream = Staged(operator, arrays, program), Stream()
        staged.enqueue(stream)
        return staged.results(stream)


def through_the_adapter(operator, arrays):
    """As TensorRT does when it runs a plan: from the serialised fields to `enqueue`."""
    (trt,) = adapter.tensorrt_modules()
    used = (tensor.dtype.name for side in tensors(operator, arrays) for tensor in side)
    if not all(hasattr(trt.DataType, tensorrt_name(name)) for name in used):
        pytest.skip("TensorRT lacks one of its types, so it runs only in a bundle")
    built = adapter.plugin(trt, operator)
    maker = adapter.creator(trt, type(operator))
    loaded = maker.create_plugin(
        "layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME
    )
    plugin = loaded.attach_to_context(None)

    def described(tensor):
        desc = trt.PluginTensorDesc()
        desc.dims, desc.type = trt.Dims(tensor.shape), adapter.tensorrt_type(trt, tensor.dtype)
        return desc

    with Context(0):
        staged, stream = Staged(operator, arrays), Stream()
        descs = [[*map(described, side)] for side in (staged.inputs, staged.outputs)]
        largest = [[SimpleNamespace(desc=d, max=d.dims) for d in side] for side in descs]
        workspace = poisoned(plugin.get_workspace_size(*largest))
        plugin.on_shape_change(*descs)
        plugin.enqueue(*descs, *staged.pointers, workspace.pointer, stream.handle)
        return staged.results(stream)
