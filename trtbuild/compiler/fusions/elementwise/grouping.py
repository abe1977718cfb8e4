"""Choose the nodes that stand alone between kernels, and the kernels that they become."""

from __future__ import annotations

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.elementwise import arithmetic
from trtbuild.compiler.fusions.elementwise.knowledge import Knowledge
from trtbuild.compiler.fusions.elementwise.lowering import RULES, Lowering
from trtbuild.compiler.fusions.elementwise.site import known
from trtbuild.compiler.partition.placement import Partition
from trtbuild.model.dependence import reads_contents
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import describe, is_named, op, reads
from trtbuild.plugins.elementwise.operations import INDEX, OPERATIONS

log = logging.getLogger(__name__)

_MOST_NODES, _MOST_OPERANDS = 128, 64
"""That one element of a result is computed from."""
_LAUNCH = 5e7
"""About the instructions that a GPU does in the time that one more kernel takes."""


@dataclass(frozen=True)
class _Trial:
    """What lowering a node by itself showed."""

    loads: list[ir.Value]
    cost: int
    loop: object
    """The turns of a reduction, or the node if its loop is an axis of its result, or None."""
    turns: int
    """How many elements of its operands one of its result usually takes."""


class Grouping:
    def __init__(self, model: ir.Model, knowledge: Knowledge, on_host: Collection[str]) -> None:
        self._graph, self._knowledge = model.graph, knowledge
        self.loops: dict[ir.Value, object] = {}
        """The loop that each tensor is computed with, if it needs one."""
        sizes = ShapeAnalysis(model, fetching=True)
        asked: dict[ir.Node | None, str] = {
            node: "asked for" for node in model.graph if is_named(node.outputs, on_host)
        }
        self._partition = partition = Partition(model, sizes, asked, may_be_whole=False)
        self._fetched, self.floating = sizes.fetched, partition.floating
        self._trials: dict[ir.Node, _Trial | None] = {}
        self._kernels = {n for s in partition.stages if s.kind == "kernel" for n in s.nodes}
        self._stages = self._wanted()
        """The nodes that are taken, in the graph's order, each with the number of its plan."""
        self._stored = {v for node in self._stages for v in node.outputs if self._is_root(v)}
        self.levels = self._levels(self._cuts())
        """Of each tensor that is stored. A kernel makes those of one level."""

    def groups(self) -> list[list[ir.Value]]:
        found = defaultdict[tuple[int, int], list[ir.Value]](list)
        for value, level in self.levels.items():
            found[level].append(value)
        return [found[level] for level in sorted(found)]

    def takes(self, node: ir.Node | None) -> bool:
        return node in self._stages

    def is_inlined(self, value: ir.Value, root: ir.Value) -> bool:
        """Return whether the kernel that makes `root` computes that tensor, or else loads it."""
        is_earlier = self.levels.get(value, self.levels[root]) < self.levels[root]
        return value.producer() in self._stages and not is_earlier

    def _trial(self, node: ir.Node) -> _Trial | None:
        if node not in self._trials:
            self._trials[node] = None
            try:
                parts = [Lowering.of(self._knowledge, [v], lambda _: False) for v in node.outputs]
            except NoMatchError as why:
                log.debug("%s keeps its plan, as %s", describe(node), why)
            else:
                drafts = [draft for part in parts for draft in part.steps.drafts]
                loads = dict.fromkeys(draft.detail for draft in drafts if draft.op == "Load")
                done = (d.op for d in drafts if d.op in OPERATIONS and d.dtype != INDEX)
                computed = [v for v in loads if self._knowledge.contents(v) is None]
                steps, cost = parts[0].steps, sum(OPERATIONS[op].cost for op in done)
                extra = steps.extents[len(steps.box) :]
                loop = extra[0] if extra else node if steps.loop >= 0 else None
                turns = math.prod(self._knowledge.usual(extra))
                self._trials[node] = _Trial(computed, cost, loop, turns)
        return self._trials[node]

    def _loads(self, node: ir.Node) -> list[ir.Value]:
        return trial.loads if (trial := self._trial(node)) else []

    def _with_floating(self, nodes: list[ir.Node]) -> Iterator[ir.Node]:
        """Yield the nodes, and the floating ones whose results they need on the device."""
        found, pending = set(nodes), [*nodes]
        while pending:
            yield (node := pending.pop())
            makers = {value.producer() for value in self._loads(node)} & self.floating
            pending += filter(None, makers - found)
            found.update(filter(None, makers))

    def _has_rule(self, node: ir.Node) -> bool:
        is_known = all(self._knowledge.contents(value) is not None for value in node.outputs)
        is_small = len(node.inputs) <= _MOST_OPERANDS and self._fetched.isdisjoint(node.outputs)
        return is_known or (op(node) in RULES and is_small)

    def _wanted(self) -> dict[ir.Node, int]:
        """Return the nodes of the plans that hold no others, less those that can wait for one."""
        able: dict[ir.Node, int] = {}
        for number, stage in enumerate(self._partition.stages):
            if stage.kind == "tensorrt" and all(map(self._has_rule, stage.nodes)):
                nodes = [*self._with_floating(stage.nodes)]
                if all(self._has_rule(node) and self._trial(node) for node in nodes):
                    able.update({node: number for node in nodes if node not in able})
        wanted, loaded = dict[ir.Node, int](), set[ir.Value]()
        for node in reversed(self._graph):
            if node in able and any(v in loaded or self._is_awaited(v) for v in node.outputs):
                wanted[node] = able[node]
                loaded.update(self._loads(node))
        return dict(reversed(wanted.items()))

    def _is_awaited(self, value: ir.Value) -> bool:
        """Return whether a kernel reads it, or the caller."""
        users = (user for user in value.consumers() if user in self._kernels)
        return value.is_graph_output() or any(value in device_inputs(user) for user in users)

    def _is_root(self, value: ir.Value) -> bool:
        others = (user for user in value.consumers() if user not in self._stages)
        is_read = value.producer() not in self.floating and any(map(reads_contents, others))
        return is_read or self._is_awaited(value)

    def _cuts(self) -> set[ir.Value]:
        """Return the tensors that are stored since computing them for each use would be slower."""
        elements = functools.cache(self._knowledge.elements)
        cuts, work = set[ir.Value](), dict[ir.Value, dict[object, int]]()
        for node, stage in self._stages.items():
            trial, own = known(self._trial(node)), dict[object, int]()
            size, loop = max(map(elements, node.outputs)) * trial.turns, trial.loop
            is_in_place = op(node) in arithmetic.RULES or op(node) in RESHAPES
            for value in (value for value in self._loads(node) if value in work):
                is_earlier = self._stages[value.producer()] < stage  # type: ignore[index]
                if value in cuts or (value in self._stored and is_earlier):
                    continue
                # Work that is reached by two ways through changes of layout is done twice.
                more = {k if is_in_place else (node, k): cost for k, cost in work[value].items()}
                again = 0 if op(node) == "Concat" else size - elements(value)
                is_costly = len(own | more) >= _MOST_NODES or sum(more.values()) * again > _LAUNCH
                if is_costly or not self._can_share_loop(node, loop, value):
                    cuts.add(value)
                else:
                    own, loop = own | more, self.loops.get(value, loop)
            own = {key: cost * trial.turns for key, cost in (own | {node: trial.cost}).items()}
            work.update(dict.fromkeys(node.outputs, own))
            self.loops.update(dict.fromkeys(node.outputs, loop) if loop is not None else {})
        return cuts

    def _can_share_loop(self, node: ir.Node, loop: object, operand: ir.Value) -> bool:
        """Return whether one loop serves both a node and an operand. Loops do not nest."""
        if (other := self.loops.get(operand)) is None:
            return True
        if isinstance(other, ir.Node):
            return op(node) == "Cast"
        return known(self._trial(node)).loop is None and loop in (None, other)

    def _levels(self, cuts: set[ir.Value]) -> dict[ir.Value, tuple[int, int]]:
        levels: dict[ir.Value, tuple[int, int]] = {}
        for node, stage in self._stages.items():
            before = [(levels[v], v in cuts) for v in self._loads(node) if v in levels]
            level = max([(stage, 0), *((first, then + is_cut) for (first, then), is_cut in before)])
            levels.update(dict.fromkeys(node.outputs, level))
        return {v: level for v, level in levels.items() if v in cuts or v in self._stored}


def device_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the tensors that a kernel, or a view, reads on the device."""
    operator = operator_of(node) if is_ours(node) else None
    return data_inputs(node, operator) if operator else reads(node)[:1]
