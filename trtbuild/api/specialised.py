"""Find a kernel of TensorRT-RTX that is wrong only with shape specialisation, or only without.

Making tensors outputs changes the kernels, and with them such a fault. So one plan is traced twice
instead, with specialisation and without, and the two are compared layer by layer.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import StagingFolder
from trtbuild.errors import InputError
from trtbuild.model.load import load_model
from trtbuild.runtime.cpu_session import CpuSession
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Specialization
from trtbuild.runtime.tracing import Layer, Trace
from trtbuild.shapes.feeds import Array, Feed, synthesise
from trtbuild.shapes.ranges import Point, corner_points
from trtbuild.verification.bisect import Watch
from trtbuild.verification.cases import compare_outputs
from trtbuild.verification.compare import Mismatch
from trtbuild.verification.traces import Traces, name_mismatch

log = logging.getLogger(__name__)

_LOADS = 8
"""How often to try for the fault, which may depend on the load and on the shapes before."""


class TracedEngine:
    """A traceable copy of the engine, and the sample on which the engine failed."""

    def __init__(
        self,
        staging: StagingFolder,
        recipe: Recipe,
        feed: Feed,
        tolerance: float,
        specialization: Specialization | None,
    ) -> None:
        self._shop, self._feed, self._tolerance = staging, feed, tolerance
        self._specialization = specialization
        self._other_way: Specialization = "eager" if specialization == "none" else "none"
        saving = replace(staging, options=replace(staging.options, save_onnx="traced.onnx"))
        self._staged = saving.build(replace(recipe, traced=True))
        nms, edges = staging.options.appended_nms(), self._staged.manifest.edges
        self._expected = CpuSession(staging.model, append_nms=nms, edges=edges).run(feed)
        self._traces = Traces(staging.folder, tolerance)

    def passes_the_other_way(self) -> bool:
        """Return whether it passes with the other specialisation. Ask this first."""
        return self._passes(self._other_way, self._traces.keep)

    def fails_again(self, history: Sequence[Point]) -> bool:
        """Return whether it fails again after `history`, or else after a corner."""
        corners = corner_points(self._staged.manifest.profiles)
        pasts = itertools.cycle([history, *([corner] for corner in corners)])
        for past in itertools.islice(pasts, _LOADS):
            self._traces.restart()
            if not self._passes(self._specialization, self._traces.check, past):
                return True
        return False

    def mismatch(self, reference: Watch) -> Mismatch | None:
        """Return the first mismatch in the run that failed."""
        if (suspect := self._traces.suspect) is None:
            return None
        assert self._staged.graph is not None
        graph = load_model(self._staged.graph).ir.graph
        found = name_mismatch(suspect, graph, reference, self._tolerance)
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
            self._staged.path,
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
