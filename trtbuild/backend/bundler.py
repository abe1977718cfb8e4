"""Build a graph as a bundle's segments, and each body of an If or a Loop likewise."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtbuild.artifact.segments import Body
from trtbuild.backend.builder import Builder, BuilderError
from trtbuild.backend.reduction import Reducer
from trtbuild.backend.refusals import refuse, refused
from trtbuild.backend.segments import (
    Built,
    Weights,
    control_details,
    dependence,
    explained,
    kernel_details,
    specs,
)
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.support import float64_nodes
from trtbuild.compiler.partition.buffers import share_buffers
from trtbuild.compiler.partition.control import OpenBody, must_open, open_bodies
from trtbuild.compiler.partition.cost import work_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import Piece, cut
from trtbuild.compiler.partition.learnt import Evidence, Learner
from trtbuild.compiler.partition.placement import Partition
from trtbuild.compiler.passes.faults.neighbours import needing_a_later_plan
from trtbuild.compiler.passes.faults.table import faulty_nodes
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import UnrunnableError
from trtbuild.errors import InputError, MachineError
from trtbuild.files import write_bytes
from trtbuild.model.bodies import can_open
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.model.structure import collected_as, describe, name_of, reads
from trtbuild.progress import Progress
from trtbuild.shapes import symbolic
from trtbuild.shapes.ranges import Ranges, envelope

log = logging.getLogger(__name__)

_MOST_FAILURES = 16
"""Of the builder, in one bundle. So many have a common cause, which the host would only hide."""


@dataclass(frozen=True)
class _Layout:
    """One attempt at cutting a graph."""

    model: ir.Model
    sizes: ShapeAnalysis
    partition: Partition
    bodies: Mapping[ir.Node, Sequence[OpenBody]]
    ranges: Sequence[CutRanges]
    is_checked: bool
    """Whether the plans' profiles are compared with the collected ranges."""
    weights: Weights = field(default_factory=Weights)


class _RetryError(Exception):
    """The graph must be cut again. Its argument has any further nodes for the host, and why."""


class Bundler:
    def __init__(
        self, builder: Builder, evidence: Evidence, progress: Progress, on_host: Mapping[str, str]
    ) -> None:
        """Prepare to build. `on_host` has the tensors whose makers go there, and why."""
        self._builder, self._evidence, self._progress = builder, evidence, progress
        self._on_host, self._numbers, self._failures = on_host, itertools.count(), 0
        self._depth, self._cut_before = 0, set[ir.Node]()
        self._plans: dict[object, tuple[Path, dict[str, str]]] = {}

    def build(self, model: ir.Model, profiles: Sequence[Ranges]) -> Built:
        graph, builder = model.graph, self._builder
        named = ((n, name) for n in graph for value in n.outputs for name in collected_as(value))
        asked = {node: self._on_host[name] for node, name in named if name in self._on_host}
        self._cut_before.update(needing_a_later_plan(graph, builder.backend))
        known = faulty_nodes(model, builder.backend)
        known |= dict.fromkeys(float64_nodes(graph), "TensorRT has no float64")
        sizes = ShapeAnalysis(model, fetching=True)
        opening = [node for node in graph if must_open(node, sizes, self._on_host)]
        makers = filter(None, (value.producer() for value in sizes.fetched))
        apart = [*filter(is_ours, graph), *opening, *makers]
        faults = dict(refused(model, envelope(profiles), builder, apart, known | asked))
        refuse(model, {k: v for k, v in faults.items() if k is None}, builder, "export it again")
        closed, sizes = set(asked), ShapeAnalysis(model, fetching=True)
        while True:
            opened = [n for n in graph if (n in faults or n in opening) and can_open(n)]
            bodies = {n: open_bodies(model, n, sizes) for n in opened if n not in closed}
            try:
                return self._attempt(model, profiles, sizes, faults, bodies)
            except _RetryError as retry:
                closed.update(bodies.keys() & retry.args[0].keys())
                faults |= retry.args[0]

    def _attempt(
        self,
        model: ir.Model,
        profiles: Sequence[Ranges],
        sizes: ShapeAnalysis,
        faults: Mapping[ir.Node | None, str],
        bodies: Mapping[ir.Node, Sequence[OpenBody]],
    ) -> Built:
        read = {node: [v for body in own for v in body.captured] for node, own in bodies.items()}
        partition = Partition(
            model, sizes, faults, read, self._cut_before.intersection(model.graph)
        )
        pieces = cut(model, sizes, partition)
        if stranded := {
            n: why for n, why in _reading_unknown_ranks(pieces, sizes) if n not in faults
        }:
            raise _RetryError(stranded)
        needed = [size for own in bodies.values() for body in own for size in body.sizes_read()]
        learner = Learner(sizes, pieces, self._evidence, needed)
        ranges = [
            learner.choose(CutRanges(model, sizes, profile, self._evidence.collected))
            for profile in profiles
        ]
        built = Built(buffers=share_buffers(pieces, sizes, ranges[-1], is_body=bool(self._depth)))
        built.learnt = envelope([learner.learnt(own) for own in ranges])
        built.fetches = bool(sizes.fetched or bodies)
        is_padded = any(getattr(operator_of(node), "padded", False) for node in model.graph)
        # The collected ranges span all the profiles, and all the calls of a body.
        is_checked = not (is_padded or ranges[1:] or built.fetches or self._depth)
        layout = _Layout(model, sizes, partition, bodies, ranges, is_checked)
        for piece in (piece for piece in pieces if piece.kind == "host"):
            self._check_runs_on_the_host(piece, partition.reasons)
        for number, piece in enumerate(pieces):
            self._progress("Building segments", number, len(pieces))
            self._add(piece, layout, built)
        built.work += work_of(pieces, sizes, self._evidence.collected | profiles[0])
        return built

    def _add(self, piece: Piece, layout: _Layout, built: Built) -> None:
        details: dict[str, Any] = {
            "inputs": [*map(name_of, piece.inputs)],
            "outputs": specs(piece.outputs),
            "carriers": {name: symbolic.encode(dim) for name, dim in piece.shape_only.items()}
            or None,
        }
        file, node = self._builder.folder / f"segment{next(self._numbers)}", piece.nodes[0]
        inner = list[Built]()
        if piece.kind == "kernel":
            details |= kernel_details(node, layout.sizes, file, layout.weights)
        elif piece.kind == "host":
            assert piece.model is not None
            write_bytes(file, ir.serde.serialize_model(piece.model).SerializeToString())
            reasons = layout.partition.reasons
            details["reasons"] = {describe(n): explained(n, reasons[n]) for n in piece.nodes}
        elif piece.kind == "tensorrt":
            own = [ranges.of_piece(piece, is_checked=layout.is_checked) for ranges in layout.ranges]
            file, dtypes = self._plan(piece, own, layout)
            built.dtypes |= dtypes
            details["outputs"] = [replace(s, dtype=dtypes[s.name]) for s in details["outputs"]]
            details |= {"profiles": own, **dependence(piece, layout.sizes)}
        else:
            inner = [self._body(node, body, layout.ranges) for body in layout.bodies[node]]
            bodies = [
                Body(len(own.segments), specs(body.own_inputs), body.results)
                for body, own in zip(layout.bodies[node], inner, strict=True)
            ]
            details |= control_details(node, layout.sizes, bodies, file)
        built.add(file, piece.kind, **details)
        for each in inner:
            built.extend(each)

    def _body(self, node: ir.Node, body: OpenBody, ranges: Sequence[CutRanges]) -> Built:
        self._depth += 1
        try:
            return self.build(body.model, [*map(body.profile, ranges)])
        except InputError as error:  # Some size in it is not known.
            raise _RetryError({node: error.message}) from error
        finally:
            self._depth -= 1

    def _plan(
        self, piece: Piece, profiles: list[Ranges], layout: _Layout
    ) -> tuple[Path, dict[str, str]]:
        assert piece.model is not None
        key = *piece.nodes, *piece.outputs, repr(profiles)
        try:
            if key not in self._plans:
                self._plans[key] = self._builder.build(piece.model, profiles)
        except BuilderError as error:
            partition = layout.partition
            if partition.is_whole:
                partition = Partition(layout.model, layout.sizes, {}, may_be_whole=False)
            reducer = Reducer(self._builder, layout.model, layout.sizes, partition, layout.ranges)
            nodes = [node for node in piece.nodes if node not in partition.floating]
            self._failures += 1
            if self._failures > _MOST_FAILURES or not (culprit := reducer.reduce(nodes, error)):
                raise
            *others, last = culprit.nodes
            is_cut = bool(others) and last not in self._cut_before
            remedy = f"{describe(last)} goes {'in a later plan' if is_cut else 'to the host'}"
            log.warning("%s", MachineError(error.message, *error.details, *culprit.report, remedy))
            self._cut_before.add(last)
            why = f"the builder fails on it: {(*error.details, error.message)[0][:200]}"
            raise _RetryError({} if is_cut else {last: why}) from error
        return self._plans[key]

    def _check_runs_on_the_host(self, piece: Piece, reasons: Mapping[ir.Node, str]) -> None:
        assert piece.model is not None
        try:
            Executor(piece.model)
        except UnrunnableError as error:
            raise MachineError(
                f"neither {self._builder.backend} nor ONNX Runtime can run part of the model",
                *(f"{describe(node)}: {reasons[node]}" for node in piece.nodes),
                *error.details,
                hint="load its TensorRT plugin with --plugin-library, or export without it",
            ) from error


def _reading_unknown_ranks(
    pieces: Sequence[Piece], sizes: ShapeAnalysis
) -> Iterator[tuple[ir.Node, str]]:
    for piece in (piece for piece in pieces if piece.kind == "tensorrt"):
        for value in (value for value in piece.inputs if value not in sizes.dims):
            why = f"the rank of {value.name} is not known, and the model is cut there"
            yield from ((node, why) for node in piece.nodes if value in reads(node))
