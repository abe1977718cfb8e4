"""A segment that runs on the CPU, between two stages on the GPU."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtbuild.artifact.segments import Segment
from trtbuild.cpu.executor import Executor
from trtbuild.model.structure import all_nodes, name_of
from trtbuild.runtime import marks
from trtbuild.runtime.steps import Call, HostSizes
from trtbuild.runtime.tensors import Tensors


class HostStage:
    graphs = 0

    def __init__(self, segment: Segment, data: bytes, tensors: Tensors) -> None:
        model = _parse(data)
        self._segment, self._executor, self._tensors = segment, Executor(model), tensors
        self._shape_only = list(segment.carriers or {})
        self._lengths = HostSizes([list((segment.carriers or {}).values())])
        self._inputs = [name_of(v) for v in model.graph.inputs if v.name not in self._shape_only]

    def run(self, call: Call) -> None:
        self._tensors.fetch([*self._inputs, *self._lengths.contents_read], call)
        feed = {name: call.contents[name] for name in self._inputs}
        for name, length in zip(self._shape_only, *self._lengths.at(call), strict=True):
            feed[name] = np.zeros(length, np.int32)
        with marks.around(self._segment):
            results = self._executor.run(feed)
        for name, result in results.items():
            self._tensors.give(name, result, call)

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
