"""Decide where each node runs, and in what order, so that there are few segments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.artifact.segments import Kind
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.support import NOT_IN_TENSORRT
from trtbuild.compiler.partition.scheduling import Suits, schedule
from trtbuild.compiler.partition.views import free_views
from trtbuild.model.dependence import RANDOM, reads_contents, shape_operands
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import HEAVY, op, reads, subgraphs
from trtbuild.shapes.symbolic import Expr, exact_quotient, product, symbols


@dataclass(frozen=True)
class Stage:
    kind: Kind
    nodes: list[ir.Node]


class Partition:
    """The stages of a graph. Each has its own copy of the `floating` shape and constant nodes."""

    def __init__(
        self,
        model: ir.Model,
        sizes: ShapeAnalysis,
        faults: Mapping[ir.Node | None, str],
        opened: Mapping[ir.Node, Sequence[ir.Value]] | None = None,
        cut_before: Collection[ir.Node] = (),
        *,
        may_be_whole: bool = True,
    ) -> None:
        """Place the nodes. `opened` has what the bodies of each steered If or Loop read."""
        self._graph, self._sizes, self._opened = model.graph, sizes, opened or {}
        self._cut_before = cut_before
        self.floating: set[ir.Node] = set()
        self.views: set[ir.Node] = set()
        """The changes of shape that are in no plan. Each is a kernel's stage, with no kernel."""
        self.reasons: dict[ir.Node, str] = {}
        """Why each node on the host is there."""
        self._kinds: dict[ir.Node, Kind] = {}
        is_cut = faults or opened or cut_before or sizes.fetched or any(map(is_ours, model.graph))
        self.is_whole = may_be_whole and not is_cut
        if self.is_whole:
            self.stages = [Stage("tensorrt", list(model.graph))]
            return
        for node in model.graph:
            if node in self._opened:
                self._kinds[node] = "branch" if op(node) == "If" else "loop"
            elif node not in faults and self._floats(node):
                self.floating.add(node)
                if any(map(self._is_needed_on_the_device, node.outputs)):
                    self._kinds[node] = "tensorrt"
            elif reason := faults.get(node) or self._host_reason(node):
                self.reasons[node], self._kinds[node] = reason, "host"
            else:
                self._kinds[node] = "kernel" if is_ours(node) else "tensorrt"
        if is_cut:
            self.views = free_views(self._kinds, self.floating, sizes)
            self._kinds.update(dict.fromkeys(self.views, "kernel"))
        self.stages = self._schedule()

    def _is_known_on_the_host(self, value: ir.Value) -> bool:
        is_given = value.is_graph_input() and value in self._sizes.contents
        is_read = is_given or value in self._sizes.fetched
        return value.is_initializer() or is_read or value.producer() in self.floating

    def _floats(self, node: ir.Node) -> bool:
        if subgraphs(node) or op(node) in RANDOM or node.domain:
            return False
        if not reads_contents(node):
            return node.inputs[0] in self._sizes.dims
        return all(map(self._is_known_on_the_host, reads(node)))

    def _is_needed_on_the_device(self, value: ir.Value) -> bool:
        kernels = [(user, operator_of(user)) for user in value.consumers() if is_ours(user)]
        return (
            value.is_graph_output()
            or any(o and value in data_inputs(n, o) for n, o in kernels)
            or any(value in self._steered_by(node) for node in self._opened)
        )

    def _steered_by(self, node: ir.Node) -> list[ir.Value]:
        """Return the tensors that an opened node needs: not those that the host can work out."""
        steering, states = node.inputs[:2], node.inputs[2:]
        given = [v for v in steering if v and v not in self._sizes.contents]
        numbers = [
            n for v in steering if v and v not in given for n in self._sizes.contents[v].flat
        ]
        origins = [self._sizes.origins[symbol] for symbol in symbols(numbers)]
        return [*given, *origins, *filter(None, states), *self._opened[node]]

    def _host_reason(self, node: ir.Node) -> str | None:
        if is_ours(node):
            is_known = all(value in self._sizes.contents for value in shape_operands(node))
            return None if is_known and self._sizes.operands(node) else "its sizes are not known"
        if not all(map(self._is_known_on_the_host, shape_operands(node))):
            return "the shape of its result depends on the data"
        for value in (*reads(node), *node.outputs):
            if value.dtype in NOT_IN_TENSORRT and value.dtype:
                return f"TensorRT has no {value.dtype.numpy().name}"
            if not isinstance(value.type, ir.TensorType | None):
                return f"{value.name} is not a tensor"
            is_apart = value.producer() in self.reasons or value.producer() in self._opened
            if is_apart and not (value.dtype and value in self._sizes.dims):
                return f"the rank or type of {value.name} is not fixed"
        return None

    def needs(self, node: ir.Node) -> list[ir.Value]:
        """Return the tensors that a placed node reads, itself or through floating nodes."""
        if node in self._opened:
            return self._steered_by(node)
        if node in self.views:
            inner = self._sizes.inner_symbols(self._sizes.dims[node.outputs[0]])
            return [reads(node)[0], *(self._sizes.origins[symbol] for symbol in inner)]
        if self._kinds.get(node) == "kernel" and (operator := operator_of(node)):
            numbers = [
                n for value in shape_operands(node) for n in self._sizes.contents[value].flat
            ]
            origins = [self._sizes.origins[symbol] for symbol in self._sizes.inner_symbols(numbers)]
            return [*data_inputs(node, operator), *origins]
        return [
            v
            for n in self.with_floating([node])
            for v in self._reads(n)
            if v.producer() not in self.floating
        ]

    def _reads(self, node: ir.Node) -> list[ir.Value]:
        return [] if self.is_worked_out(node) else reads(node)

    def is_worked_out(self, node: ir.Node) -> bool:
        """Return whether it reads only a shape that the host can work out from the inputs."""
        is_shape = node in self.floating and not reads_contents(node)
        return is_shape and not self._sizes.inner_symbols(self._sizes.dims[reads(node)[0]])

    def with_floating(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        found = set(nodes)
        pending = list(found)
        while pending:
            makers = {value.producer() for value in self._reads(pending.pop())}
            fresh = [
                node for node in makers if node and node in self.floating and node not in found
            ]
            found.update(fresh)
            pending += fresh
        return found

    def _may_vanish(self, node: ir.Node) -> set[Expr]:
        """Return the sizes that depend on the data, and at 0 leave all of its results empty."""
        sizes = self._sizes
        shapes = [sizes.dims.get(value, ()) for value in node.outputs]
        return {
            length
            for length in sizes.inner_symbols(shapes[0])
            for low, high in [sizes.limits.get(length, (0, None))]
            if low == 0 and (length.op == "dim" or high is not None)  # Or its range is learnt.
            if all(exact_quotient(product(dims), length) is not None for dims in shapes)
        }

    def _schedule(self) -> list[Stage]:
        """Return the stages. Kernels, Ifs and Loops go first, each as a stage of its own."""
        nodes = list(self._kinds)
        numbers: dict[ir.Node | None, int] = {node: n for n, node in enumerate(nodes)}
        # A fetch or a cut is a step of no kind, which parts the nodes on either side of it.
        fetched = [v for node in nodes for v in node.outputs if v in self._sizes.fetched]
        fetches = {value: len(nodes) + n for n, value in enumerate(fetched)}
        before = [
            [fetches.get(v) or numbers[v.producer()] for v in self.needs(node) if v.producer()]
            for node in nodes
        ]
        before += [[numbers[value.producer()]] for value in fetched]
        for number in (numbers[node] for node in self._cut_before if node in numbers):
            before.append(before[number] or [*range(number)][-1:])
            before[number] = [len(before) - 1]
        kinds = [*self._kinds.values(), *[None] * (len(before) - len(nodes))]
        lengths = [*map(self._may_vanish, nodes)]
        fragile = {n for n, node in enumerate(nodes) if op(node) in HEAVY and lengths[n]}

        def choice(kind: Kind, length: Expr | None = None) -> tuple[Kind, Suits]:
            """Return a kind of stage, with the test of which nodes suit it.

            TensorRT fails on some products of empty tensors. So those go only into plans whose
            results are all empty along with one `length`, which the runner then skips.
            """

            def suits(number: int) -> bool:
                if kinds[number] != kind or kind != "tensorrt":
                    return kinds[number] == kind
                return length in lengths[number] if length else number not in fragile

            return kind, suits

        vanishing = sorted({length for n in fragile for length in lengths[n]}, key=repr)
        choices = [choice("tensorrt"), choice("host"), *(choice("tensorrt", n) for n in vanishing)]
        alone: tuple[Kind, Suits] = "kernel", lambda n: kinds[n] not in ("tensorrt", "host")
        return [
            Stage(kind, [nodes[number] for number in part])
            for label, taken in schedule(before, alone, choices)
            for part in ([[number] for number in taken] if label == "kernel" else [taken])
            if (kind := kinds[part[0]])
        ]
