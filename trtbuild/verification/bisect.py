"""Find the first tensor that differs from the reference, given a way to watch tensors.

Making a tensor an output changes what TensorRT fuses, which can hide a fault. So only a few are
watched at a time, and fewer still if the fault then vanishes.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from trtbuild.artifact.edges import Edges
from trtbuild.compiler.edges import apply_edges
from trtbuild.compiler.normalise import normalise
from trtbuild.cpu.executor import Executor
from trtbuild.model.dependence import made_from_data, sized_by_data
from trtbuild.model.edit import clone, expose
from trtbuild.model.load import load_model
from trtbuild.model.structure import ancestors, describe, name_of, signature
from trtbuild.shapes.feeds import Feed, conform
from trtbuild.verification.compare import Difference, Mismatch, compare

log = logging.getLogger(__name__)


Watch = Callable[[Sequence[str]], Feed]
"""The outputs, and the tensors named."""
WATCHED = 16


def bisect_graph(
    rewritten: Path, model: Path, feed: Feed, tolerance: float, edges: Edges | None = None
) -> Mismatch | None:
    """Find the first mismatch on the CPU, among the tensors that kept their names."""
    graph = load_model(rewritten).ir
    names = {value.name for node in graph.graph for value in node.outputs}
    watch = watcher(graph, feed)
    return search(normalised(model, edges), watch, feed, tolerance, 4 * WATCHED, names.__contains__)


def normalised(path: Path, edges: Edges | None = None) -> ir.Model:
    apply_edges(model := load_model(path), edges)
    normalise(model.ir)
    return model.ir


def watcher(model: ir.Model, feed: Feed) -> Watch:
    feed = conform(feed, signature(model.graph.inputs), "the sample")

    def watch(names: Sequence[str]) -> Feed:
        copy = clone(model)
        expose(copy.graph, names)
        return Executor(copy, literal=True).run(feed)

    return watch


def search(
    model: ir.Model,
    watch: Watch,
    feed: Feed,
    tolerance: float,
    width: int,
    exists: Callable[[str], bool],
) -> Mismatch | None:
    graph, reference = model.graph, watcher(model, feed)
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
    return Mismatch(name_of(first[0]), describe(maker), first[1], around, len(suspects))
