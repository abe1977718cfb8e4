"""A session over an ONNX file, for reference results and for checking rewrites with no GPU."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild import serial
from trtbuild.artifact.edges import EDGES, Edges
from trtbuild.compiler.edges import apply_edges
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.passes.append_nms import with_nms
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.rounding import own_precision
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.model.dependence import analyse, detection_outputs
from trtbuild.model.load import Model, load_model
from trtbuild.runtime.recording import Recorder
from trtbuild.runtime.session import APPENDED_NMS, Session
from trtbuild.shapes.feeds import Feed, conform, point_of


class CpuSession(Session):
    def __init__(
        self,
        path: Path,
        *,
        append_nms: Sequence[Any] | None = None,
        record: PathLike | None = None,
        edges: Edges | None = None,
    ) -> None:
        """Load a model. With the settings of `--append-nms`, a raw head gets that NMS.

        It also gets the outputs and the preprocessing in `edges`, unless it has such of its own.
        """
        self.model = load_model(path)
        self.edges = _saved_edges(self.model)
        if edges and not self.edges:
            self.edges = replace(edges, io_precision=None)
            apply_edges(self.model, self.edges)
        if append_nms and not detection_outputs(self.model.ir.graph):
            normalise(self.model.ir)
            self.model.ir = with_nms(self.model.ir, *append_nms)
        self.inputs, self.outputs = self.model.inputs, self.model.outputs
        self._executor = Executor(self.model.ir)
        self.detections = detection_outputs(self.model.ir.graph)
        self.appended_nms = json.loads(self.model.ir.metadata_props.get(APPENDED_NMS, "null"))
        self.shape_inputs = analyse(self.model.ir.graph).shape_inputs
        self._recorder = (
            None if record is None else Recorder(Path(record), self.model.digest, self.edges)
        )
        self.precision = own_precision(self.model.ir.graph).name

    def run(self, inputs: object) -> Feed:
        feed = conform(inputs, self.inputs, "the call")
        results = self._executor.run(feed)
        if self._recorder:
            self._recorder.add(point_of(feed, self.shape_inputs))
        return results

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()


def _saved_edges(model: Model) -> Edges | None:
    if (text := model.ir.metadata_props.get(EDGES)) is None:
        return None
    try:
        return serial.convert(json.loads(text), Edges)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the metadata {EDGES} of {model.path} is damaged", str(error), hint="save it again"
        ) from error
