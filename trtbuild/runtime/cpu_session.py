"""A session over an ONNX file, for reference results and for checking rewrites with no GPU."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtbuild.cpu.executor import Executor
from trtbuild.cpu.rounding import narrow_floats
from trtbuild.graph.fusions import yolo
from trtbuild.graph.normalise import normalise
from trtbuild.model.dependence import detection_outputs
from trtbuild.model.load import load_model
from trtbuild.runtime.session import APPENDED_NMS, Session
from trtbuild.shapes.feeds import Feed, conform


class CpuSession(Session):
    def __init__(self, path: Path, *, append_nms: Sequence[Any] | None = None) -> None:
        """With the settings of `--append-nms`, a raw head gets what such a build gave it."""
        self.model = load_model(path)
        if append_nms and not detection_outputs(self.model.ir.graph):
            normalise(self.model.ir)
            self.model.ir = yolo.append_nms(self.model.ir, *append_nms)
        self.inputs, self.outputs = self.model.inputs, self.model.outputs
        self._executor = Executor(self.model.ir)
        self.detections = detection_outputs(self.model.ir.graph)
        self.appended_nms = json.loads(self.model.ir.metadata_props.get(APPENDED_NMS, "null"))
        used = narrow_floats(self.model.ir.graph)
        self.precision = "bf16" if ir.DataType.BFLOAT16 in used else "fp16" if used else "fp32"

    def run(self, inputs: object) -> Feed:
        return self._executor.run(conform(inputs, self.inputs, "the call"))

    def close(self) -> None:
        """There is nothing that garbage collection does not free."""
