"""Find a kernel of TensorRT-RTX that is wrong only with shape specialisation, or only without.

Making tensors outputs changes the kernels, and with them such a fault. So one plan is traced twice
instead, with specialisation and without, and the two are compared layer by layer.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import Workshop
from trtbuild.errors import InputError
from trtbuild.model.load import load_model
from trtbuild.model.structure import describe, name_of, parsed_name
from trtbuild.runtime.cpu_session import CpuSession
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Specialization
from trtbuild.runtime.tracing import Layer, Trace
from trtbuild.shapes.feeds import Array, Feed, is_float, synthesise
from trtbuild.shapes.ranges import Point, corner_points
from trtbuild.verification.cases import compare_outputs
from trtbuild.verification.compare import Departure, Difference, compare

log = logging.getLogger(__name__)
Watch = Callable[[Sequence[str]], Feed]
"""The outputs, and the tensors named."""

_LOADS = 8
"""How often to try for the fault, which may depend on the load and on the shapes before."""
_JUMP = 10
"""A fault makes the error this many times any before it. Rounding only creeps up."""


@dataclass(frozen=True)
class Suspect:
    layer: Layer
    difference: Difference
    actual: Array
    sound: Array


class Traces:
    """Keeps the tensors of a run with right answers on disk, and compares another's with them."""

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


class Inquiry:
    """A twin of the engine that can be traced, and the sample on which the engine failed."""

    def __init__(
        self,
        shop: Workshop,
        recipe: Recipe,
        feed: Feed,
        tolerance: float,
        specialization: Specialization | None,
    ) -> None:
        self._shop, self._feed, self._tolerance = shop, feed, tolerance
        self._specialization = specialization
        self._other_way: Specialization = "eager" if specialization == "none" else "none"
        saving = replace(shop, options=replace(shop.options, save_onnx="traced.onnx"))
        self._draft = saving.draft(replace(recipe, traced=True))
        self._expected = CpuSession(shop.model, append_nms=shop.options.appended_nms()).run(feed)
        self._traces = Traces(shop.folder, tolerance)

    def passes_the_other_way(self) -> bool:
        """With specialisation if the engine failed without, and the reverse. Ask this first."""
        return self._passes(self._other_way, self._traces.keep)

    def fails_again(self, history: Sequence[Point]) -> bool:
        """After `history`, or else after a corner: the engine's kernel cache had a past too."""
        corners = corner_points(self._draft.manifest.profiles)
        pasts = itertools.cycle([history, *([corner] for corner in corners)])
        for past in itertools.islice(pasts, _LOADS):
            self._traces.restart()
            if not self._passes(self._specialization, self._traces.check, past):
                return True
        return False

    def departure(self, reference: Watch) -> Departure | None:
        """In the run that failed."""
        if (suspect := self._traces.suspect) is None:
            return None
        assert self._draft.graph is not None
        graph = load_model(self._draft.graph).ir.graph
        found = name_departure(suspect, graph, reference, self._tolerance)
        return replace(found, remedy=self._other_way)

    def _passes(
        self, specialization: Specialization | None, trace: Trace, past: Sequence[Point] = ()
    ) -> bool:
        def pass_on(layer: Layer, array: Array) -> None:
            if is_watching:
                trace(layer, array)

        is_watching = False
        self._shop.progress("Tracing kernels", 0, None)
        with GpuSession(
            self._draft.path,
            device=self._shop.options.device,
            specialization=specialization,
            plugin_libraries=self._shop.options.plugin_libraries,
            trace=pass_on,
        ) as session:
            for point in past:
                with contextlib.suppress(InputError):  # Made-up data may leave a bundle's ranges.
                    session.run(synthesise(session.inputs, point, self._feed))
            is_watching = True
            results = session.run(self._feed)
        found = compare_outputs(results, self._expected, session.detections, self._tolerance)
        return not any(difference.fault for difference in found.values())


def name_departure(
    suspect: Suspect, graph: ir.Graph, reference: Watch, tolerance: float
) -> Departure:
    """TensorRT has its own names for tensors, so the model's is told by its contents."""
    layer, difference = suspect.layer, suspect.difference
    nodes = [n for n in graph if parsed_name(n) in layer.nodes]
    if not nodes:
        return Departure(f"the result of {layer.name}", layer.name, difference, [], 0, layer.name)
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
    return Departure(tensor, first, difference, results, 0, layer.name, rest or None)
