"""What every kind of session offers."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from trtbuild.artifact.edges import Edges
from trtbuild.artifact.manifest import Manifest
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.runtime.feedback import Feedback
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.signature import TensorSpec

Specialization = Literal["eager", "none"]

APPENDED_NMS = "trtbuild.append_nms"
"""The key under which a saved graph's metadata has those settings."""


class Session(abc.ABC):
    """A model that can be run, from several threads too. Close it, or use it in `with`."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    precision: str
    manifest: Manifest | None = None
    """None for an ONNX file."""
    shape_inputs: Sequence[str] = ()
    """The inputs whose contents decide shapes."""
    detections: Sequence[str] = ()
    """The outputs that come after NMS."""
    appended_nms: Sequence[Any] | None = None
    """The settings of `--append-nms`, if the graph was built with it."""
    edges: Edges | None = None
    """What `--outputs`, `--io-precision` and `--preprocess` changed, if it was built with any."""

    @abc.abstractmethod
    def run(self, inputs: object) -> Feed:
        """Take arrays by input name, or a model's only one, and return NumPy arrays by name."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def feedback(self, fed: Mapping[str, str]) -> Feedback:
        """Start a sequence of calls in which each output in `fed` becomes the input named."""
        return Feedback(self._step, self.inputs, self.outputs, fed)

    def _step(
        self, inputs: Mapping[str, object], fed: Mapping[str, str], state: dict[str, Any]
    ) -> Feed:
        results = self.run({**state, **inputs})
        state.update({name: results.pop(output) for output, name in fed.items()})
        return results

    def __call__(self, inputs: object = None, /, **named: object) -> Feed:
        return self.run(named if inputs is None else inputs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def run_sample(session: Session, sample: Sample) -> Feed:
    try:
        return session.run(sample.feed)
    except InputError as error:
        error.message = f"{sample.source}: {error.message}"
        raise
