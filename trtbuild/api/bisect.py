"""Find the node at which an engine goes wrong, by building it again with further outputs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from trtbuild.api.recipe import Recipe
from trtbuild.api.specialised import TracedEngine
from trtbuild.api.staging import StagingFolder
from trtbuild.artifact.backends import choose
from trtbuild.compiler.edges import edges_asked_for
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.load import load_model
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Specialization
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Point, varies
from trtbuild.verification.bisect import WATCHED, normalised, search, watcher
from trtbuild.verification.compare import Mismatch

log = logging.getLogger(__name__)


def bisect_engine(
    staging: StagingFolder,
    recipe: Recipe,
    feed: Feed,
    tolerance: float,
    specialization: Specialization | None,
    history: Sequence[Point] = (),
) -> Mismatch | None:
    """Find the first mismatch on `feed`, which failed after the shapes in `history`."""
    options = staging.options
    model = normalised(staging.model, edges_asked_for(load_model(staging.model), options))
    if choose(options.backend, find_gpu(options.device)).is_rtx and varies(recipe.profiles):
        traced = TracedEngine(staging, recipe, feed, tolerance, specialization)
        if not traced.passes_the_other_way():
            specialization = "none"  # Whose kernels are the same at each load.
        elif not traced.fails_again(history):
            return None
        elif found := traced.mismatch(watcher(model, feed)):
            return found

    def watch(names: Sequence[str]) -> Feed:
        staging.progress("Bisecting", 0, None)
        staged = replace(staging, options=replace(options, save_onnx=None)).build(
            replace(recipe, exposed=names)
        )
        with GpuSession(
            staged.path,
            device=options.device,
            specialization=specialization,
            plugin_libraries=options.plugin_libraries,
        ) as session:
            return session.run(feed)

    return search(model, watch, feed, tolerance, WATCHED, lambda name: True)
