"""A session over an ONNX file, for reference results and for checking rewrites with no GPU."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from trtbuild.cpu.executor import Executor
from trtbuild.cpu.rounding import narrow_floats
from trtbuild.model.load import load_model
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Feed, conform


class CpuSession(Session):
    def __init__(self, path: Path) -> None:
        self.model = load_model(path)
        self.inputs, self.outputs = self.model.inputs, self.model.outputs
        self._executor = Executor(self.model.ir)
        used = narrow_floats(self.model.ir.graph)
        self.precision = "bf16" if ir.DataType.BFLOAT16 in used else "fp16" if used else "fp32"

    def run(self, inputs: object) -> Feed:
        return self._executor.run(conform(inputs, self.inputs, "the call"))

    def close(self) -> None:
        """There is nothing that garbage collection does not free."""
