"""A segment that runs on the CPU, between two stages on the GPU."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtbuild.artifact.segments import Segment
from trtbuild.cpu.executor import Executor
from trtbuild.model.structure import all_nodes, name_of
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.steps import Call, HostSizes


class HostStage:
    graphs = 0

    def __init__(self, segment: Segment, data: bytes, memory: Memory, on_device: Collection[str]):
        """Load a host segment. `on_device` has the tensors that the GPU's segments read."""
        model = _parse(data)
        self._executor, self._memory, self._on_device = Executor(model), memory, on_device
        self._shape_only = list(segment.carriers or {})
        self._lengths = HostSizes([list((segment.carriers or {}).values())])
        self._inputs = {
            name_of(v): v.dtype for v in model.graph.inputs if v.name not in self._shape_only
        }

    def run(self, call: Call) -> None:
        memory = self._memory
        absent = {
            name: memory.view(name, call.shapes[name], dtype.numpy())
            for name, dtype in self._inputs.items()
            if name not in call.contents and dtype
        }
        call.contents |= memory.fetch(absent) if absent else {}
        feed = {name: call.contents[name] for name in self._inputs}
        for name, length in zip(self._shape_only, *self._lengths.at(call), strict=True):
            feed[name] = np.zeros(length, np.int32)
        for name, result in self._executor.run(feed).items():
            call.contents[name] = result
            if isinstance(result, np.ndarray):  # It may also be a sequence or a map.
                call.shapes[name] = result.shape
            if name in self._on_device:
                memory.put(name, result)

    def close(self) -> None:
        """Do nothing, as garbage collection frees it all."""


def _parse(data: bytes) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(onnx.ModelProto.FromString(data))
    except DecodeError as error:
        raise ValueError("a host segment is not an ONNX model") from error
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += [a.value for node in all_nodes(model.graph) for a in node.attributes.values()]
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
        raise ValueError("a host segment points to a file outside the bundle")
    return model
