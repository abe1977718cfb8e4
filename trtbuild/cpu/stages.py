"""A graph cut at chosen nodes, so that their operands can be changed from run to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.cpu.executor import Executor
from trtbuild.model.edit import extract
from trtbuild.model.structure import name_of, reads
from trtbuild.shapes.feeds import Array, Feed

Compute = Callable[[ir.Node, Mapping[str, Array]], Array]
"""Gives the result of a chosen node, from the tensors known by then."""


def lean_executor(model: ir.Model) -> Executor:
    """Load a model that is one of many: it gets one thread, and keeps no memory between runs."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = None
    return Executor(model, literal=True, jobs=os.cpu_count() or 1, keeps_memory=False)


@dataclass(frozen=True)
class _Stage:
    chosen: ir.Node | None
    executor: Executor | None
    """Of the nodes from there to the next chosen one."""
    inputs: list[str]
    needed: set[str]
    """By later stages."""


class Stages:
    def __init__(
        self, model: ir.Model, chosen: Collection[ir.Node], wanted: Collection[ir.Value]
    ) -> None:
        """Cut a typed graph, whose chosen nodes have one result each and all lead to `wanted`."""
        groups: list[tuple[ir.Node | None, list[ir.Node]]] = [(None, [])]
        for node in model.graph:
            if node in chosen:
                groups.append((node, []))
            else:
                groups[-1][1].append(node)
        needed, self._stages = set(wanted), list[_Stage]()
        for head, nodes in reversed(groups):
            later, used = {*map(name_of, needed)}, []
            ends = [value for node in nodes for value in node.outputs if value in needed]
            for node in reversed(nodes):
                if not needed.isdisjoint(node.outputs):
                    used.append(node)
                    needed.update(reads(node))
            part = extract(model, used[::-1], ends)
            inputs = [*map(name_of, part.graph.inputs)]
            self._stages.insert(
                0, _Stage(head, lean_executor(part) if ends else None, inputs, later)
            )
            needed.update(reads(head) if head else ())

    def steps(
        self, known: Feed, compute: Compute, start: ir.Node | None = None
    ) -> Iterator[tuple[ir.Node | None, Feed]]:
        """Yield each chosen node with the tensors before it, and last None with the wanted ones.

        Given what was yielded with a node, and that node as `start`, it goes on from there.
        """
        first = [stage.chosen for stage in self._stages].index(start)
        for stage in self._stages[first:]:
            if stage.chosen:
                yield stage.chosen, known
                known = known | {name_of(stage.chosen.outputs[0]): compute(stage.chosen, known)}
            if stage.executor:
                known = known | stage.executor.run({name: known[name] for name in stage.inputs})
            known = {name: array for name, array in known.items() if name in stage.needed}
        yield None, known

    def run(self, known: Feed, compute: Compute, start: ir.Node | None = None) -> Feed:
        return next(ends for node, ends in self.steps(known, compute, start) if node is None)
