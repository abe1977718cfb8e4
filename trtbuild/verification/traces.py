"""Compare the tensors between a plan's kernels in two runs, and name the node that differs."""

from __future__ import annotations

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtbuild.model.structure import describe, name_of, parsed_name
from trtbuild.runtime.tracing import Layer
from trtbuild.shapes.feeds import Array, is_float
from trtbuild.verification.bisect import Watch
from trtbuild.verification.compare import Difference, Mismatch, compare

log = logging.getLogger(__name__)


_JUMP = 10
"""A fault makes the error this many times any before it. Rounding only creeps up."""


@dataclass(frozen=True)
class Suspect:
    layer: Layer
    difference: Difference
    actual: Array
    sound: Array


class Traces:
    """The tensors of a run with right answers, kept on disk to compare another run's with."""

    def __init__(self, folder: Path, tolerance: float) -> None:
        self._folder, self._tolerance = Path(tempfile.mkdtemp(dir=folder)), tolerance
        self._sound: list[tuple[Layer, tuple[int, ...]]] = []
        self.restart()

    def restart(self) -> None:
        self.suspect: Suspect | None = None
        self._next, self._worst, self._is_settled = 0, 0.0, False

    def keep(self, layer: Layer, array: Array) -> None:
        (self._folder / str(len(self._sound))).write_bytes(array.tobytes())
        self._sound.append((layer, array.shape))

    def check(self, layer: Layer, array: Array) -> None:
        number, self._next = self._next, self._next + 1
        # Sizes that depend on the data may put the two runs out of step.
        self._is_settled |= self._sound[number : number + 1] != [(layer, array.shape)]
        if self._is_settled:
            return
        sound = np.frombuffer((self._folder / str(number)).read_bytes(), array.dtype)
        sound = sound.reshape(array.shape)
        # Whatever is not finite in a run with right answers does no harm.
        kept = np.isfinite(sound) if is_float(sound.dtype) else ...
        found = compare(array[kept], sound[kept], self._tolerance)
        log.debug("%s: relative error %.3g", layer.name, found.error)
        self._is_settled = bool(found.fault) and found.error >= _JUMP * self._worst
        if self._is_settled or (found.fault and not self.suspect):
            self.suspect = Suspect(layer, found, array, sound)
        self._worst = max(self._worst, found.error)


def name_mismatch(
    suspect: Suspect, graph: ir.Graph, reference: Watch, tolerance: float
) -> Mismatch:
    """Name the model's tensor by its contents, as TensorRT has its own names for tensors."""
    layer, difference = suspect.layer, suspect.difference
    nodes = [n for n in graph if parsed_name(n) in layer.nodes]
    if not nodes:
        return Mismatch(f"the result of {layer.name}", layer.name, difference, [], 0, layer.name)
    results = [name_of(value) for node in nodes for value in node.outputs if value.name]
    known = reference(results)
    errors = {
        name: found.error
        for name in reversed(results)
        if name in known and not (found := compare(suspect.sound, known[name], tolerance)).fault
    }
    tensor = min(errors, key=errors.__getitem__, default=results[-1])
    if errors and (from_model := compare(suspect.actual, known[tensor], tolerance)).fault:
        difference = from_model
    first, *rest = map(describe, nodes)
    return Mismatch(tensor, first, difference, results, 0, layer.name, rest or None)
