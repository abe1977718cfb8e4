"""Find the first tensor that departs from the reference.

Making a tensor an output changes what TensorRT fuses, which can hide a fault. So only a few are
watched at a time, and fewer still if the fault then vanishes. A fault that depends on
shape specialisation is looked for in another way, by `specialised`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtbuild.api.recipe import Recipe
from trtbuild.api.specialised import Inquiry, Watch
from trtbuild.api.staging import Workshop
from trtbuild.artifact.backends import choose
from trtbuild.compiler.normalise import normalise
from trtbuild.cpu.executor import Executor
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.dependence import made_from_data, sized_by_data
from trtbuild.model.edit import clone, expose
from trtbuild.model.load import load_model
from trtbuild.model.structure import ancestors, describe, name_of
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Specialization
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Point, varies
from trtbuild.verification.compare import Departure, Difference, compare

log = logging.getLogger(__name__)
_WATCHED = 16


def bisect_engine(
    shop: Workshop,
    recipe: Recipe,
    feed: Feed,
    tolerance: float,
    specialization: Specialization | None,
    history: Sequence[Point] = (),
) -> Departure | None:
    """`history` has the shapes that the engine had been given before it failed on `feed`."""
    options, model = shop.options, _normalised(shop.model)
    if choose(options.backend, find_gpu(options.device)).is_rtx and varies(recipe.profiles):
        inquiry = Inquiry(shop, recipe, feed, tolerance, specialization)
        if not inquiry.passes_the_other_way():
            specialization = "none"  # Whose kernels are the same at each load.
        elif not inquiry.fails_again(history):
            return None
        elif found := inquiry.departure(_watcher(model, feed)):
            return found

    def watch(names: Sequence[str]) -> Feed:
        shop.progress("Bisecting", 0, None)
        draft = replace(shop, options=replace(options, save_onnx=None)).draft(
            replace(recipe, exposed=names)
        )
        with GpuSession(
            draft.path,
            device=options.device,
            specialization=specialization,
            plugin_libraries=options.plugin_libraries,
        ) as session:
            return session.run(feed)

    return _search(model, watch, feed, tolerance, _WATCHED, lambda name: True)


def bisect_graph(rewritten: Path, model: Path, feed: Feed, tolerance: float) -> Departure | None:
    """On the CPU, among the tensors that kept their names."""
    graph = load_model(rewritten).ir
    names = {value.name for node in graph.graph for value in node.outputs}
    watch = _watcher(graph, feed)
    return _search(_normalised(model), watch, feed, tolerance, 4 * _WATCHED, names.__contains__)


def _normalised(path: Path) -> ir.Model:
    model = load_model(path).ir
    normalise(model)
    return model


def _watcher(model: ir.Model, feed: Feed) -> Watch:
    def watch(names: Sequence[str]) -> Feed:
        copy = clone(model)
        expose(copy.graph, names)
        return Executor(copy, literal=True).run(feed)

    return watch


def _search(
    model: ir.Model,
    watch: Watch,
    feed: Feed,
    tolerance: float,
    width: int,
    exists: Callable[[str], bool],
) -> Departure | None:
    graph, reference = model.graph, _watcher(model, feed)
    unsteady, live = sized_by_data(graph), made_from_data(graph)
    order = [value for node in graph for value in node.outputs]
    suspects = [
        value
        for value in order
        if value in live and value.dtype and value.dtype.is_floating_point() and value.uses()
        if value.name not in unsteady and exists(name_of(value)) and not value.is_graph_output()
    ]
    first: tuple[ir.Value, Difference] | None = None
    while suspects or first is None:
        step = -(-(len(suspects) + 1) // (width + 1))
        watched = suspects[step - 1 :: step]
        watched += [first[0]] if first else []
        names = [*map(name_of, watched)]
        actual, expected = watch(names), reference(names)
        found = {
            value: compare(actual[name], expected[name], tolerance)
            for value in order
            if (name := name_of(value)) in actual and name in expected and name not in unsteady
        }
        for value, difference in found.items():
            log.debug("%s: relative error %.3g", value.name, difference.error)
        wrong = next((value for value in found if found[value].fault), None)
        if wrong is None and width > 1 and suspects:
            width //= 4
            continue
        if wrong is None:
            break
        first = wrong, found[wrong]
        before = ancestors([wrong], lambda node: True) - {wrong}
        before -= ancestors(before.intersection(found), lambda node: True)
        suspects = [value for value in suspects if value in before]
    if first is None or (maker := first[0].producer()) is None:
        return None
    near = [maker, *maker.predecessors(), *maker.successors()]
    around = [name_of(n.outputs[0]) for n in near]
    return Departure(name_of(first[0]), describe(maker), first[1], around, len(suspects))
