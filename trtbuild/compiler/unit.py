"""A model on its way through the passes, and the one form that every pass has."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from trtbuild.artifact.backends import Backend
from trtbuild.artifact.manifest import Choice
from trtbuild.compiler.analysis.matching import NoMatchError, explain
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.decisions import Decisions
from trtbuild.compiler.kinds import kind_of
from trtbuild.compiler.policy import Policy, Region
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.edit import clone
from trtbuild.model.structure import all_nodes, describe, is_named, op
from trtbuild.options.build import BuildOptions, is_estimable
from trtbuild.precisions import Precision
from trtbuild.shapes.ranges import Ranges


@dataclass
class Report:
    """What the passes did and what they left, for the manifest."""

    regions: list[Choice] = field(default_factory=list)
    rewrites: dict[str, None] = field(default_factory=dict)
    """Those that changed the graph, of the ones that the check may leave out."""
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict)
    fp32_share: float | None = None
    fp32_cause: str | None = None
    layout_changes: int | None = None
    avoided: dict[str, int] = field(default_factory=dict)
    legalised: dict[str, int] = field(default_factory=dict)
    """How many nodes of each operator were rewritten into others that the back end has."""
    inexact: dict[str, None] = field(default_factory=dict)
    """How each rewrite that changes the arithmetic does so, and by how much."""
    origins: dict[str, list[str]] = field(default_factory=dict)
    """The model's own nodes that each new or merged node does."""

    def add(self, body: Report) -> None:
        """Take in the report on a body of an If or a Loop."""
        self.regions = [*{(r.family, r.node): r for r in (*self.regions, *body.regions)}.values()]
        self.rewrites |= body.rewrites
        self.inexact |= body.inexact
        for name, own in body.origins.items():
            self.origins[name] = [old for each in own for old in self.origins.get(each, [each])]
        self.legalised = dict(Counter(self.legalised) + Counter(body.legalised))
        for reason, names in body.kept_in_fp32.items():
            self.kept_in_fp32.setdefault(reason, []).extend(names)


@dataclass
class Unit:
    """A normalised model with all that its passes may know. A pass edits or replaces `model`."""

    model: ir.Model
    profile: Ranges
    options: BuildOptions
    backend: Backend
    is_bundle: bool
    lacks: Callable[[str], bool]
    """Whether the back end has no such operator."""
    magnitudes: Mapping[str, float] | None = None
    decisions: Decisions = field(default_factory=Decisions)
    named: dict[str, list[str]] = field(default_factory=dict)
    """Nodes that are named for FP32, with their tensors, by reason."""
    spared: Collection[str] = ()
    """The names of the nodes and tensors that no rewrite may merge away."""
    on_host: Mapping[str, str] = field(default_factory=dict)
    """The tensors whose makers go to the host though TensorRT could take them, and why."""
    report: Report = field(default_factory=Report)
    notes: dict[object, Any] = field(default_factory=dict)
    """What the running pass has worked out of the graph, and keeps though it edits that."""

    @property
    def policy(self) -> Policy:
        decided = self.decisions.tuned, self.decisions.dropped
        estimates = self.is_bundle and self.is_estimable
        return Policy(self.options.families(), self.is_bundle, *decided, estimates)

    @property
    def is_estimable(self) -> bool:
        """Whether our dense kernels take its precision, and their times on its GPU are known."""
        return is_estimable(self.options, find_gpu(self.options.device))

    @property
    def precision(self) -> Precision:
        return self.options.number_format

    @property
    def shapes(self) -> ShapeAnalysis:
        return shapes_of(self.model)

    def nodes(self, *kinds: str) -> list[ir.Node]:
        """Return the main graph's nodes of those operators."""
        return [node for node in self.model.graph if op(node) in kinds]

    def has(self, *kinds: str) -> bool:
        """Return whether it holds one of those operators, in a subgraph too."""
        return any(op(node) in kinds for node in all_nodes(self.model.graph))

    def varied(self, decisions: Decisions) -> Unit:
        """Return a copy, which shares the weights, to go on from with other decisions."""
        report = copy.deepcopy(self.report)
        return replace(self, model=clone(self.model), decisions=decisions, report=report, notes={})


Condition = Callable[[Unit], object]


@dataclass(frozen=True)
class Pass:
    """One step of the compiler. After one that edits the graph, it is pruned and typed again."""

    name: str
    run: Callable[[Unit], None]
    when: Condition = lambda unit: True
    opset: int = 0
    """The model is first converted to at least this."""
    rewrite: str | None = None
    """If the check may leave it out, the name under which it does."""


def compiler_pass(**details: Any) -> Callable[[Callable[[Unit], None]], Pass]:
    """Make a function a `Pass`, named after it. The keywords are that class's other fields."""
    return lambda run: Pass(run.__name__.replace("_", "-"), run, **details)


def fusion(family: str, **details: Any) -> Callable[[Callable[[Unit], Iterator[Region]]], Pass]:
    """Make a generator of regions a `Pass`, which replaces those that the policy chooses."""

    def run(find: Callable[[Unit], Iterator[Region]], unit: Unit) -> None:
        policy = unit.policy
        sizes = unit.shapes if unit.options.tune or policy.measured else None
        for region in find(unit):
            own, name = region.family or family, describe(region.node)
            kind = kind_of(own, region.node, sizes) if sizes else None
            key = kind if kind and kind in policy.measured else name
            is_fused, reason = policy.choose(own, key, region.needed, region.faster)
            if any(is_named(node.outputs, unit.on_host) for node in (region.node, *region.parts)):
                is_fused, reason = False, "part of it is put on the host"
            try:
                if is_fused:
                    region.replace()
                    unit.report.rewrites[own] = None
            except NoMatchError as why:
                is_fused, reason = False, str(why)
                for node in (region.node, *region.parts):
                    explain(node, f"it is not fused, as {why}")
            unit.report.regions.append(Choice(own, name, is_fused, reason, kind))

    return lambda find: Pass(
        find.__name__.replace("_", "-"), functools.partial(run, find), **details
    )
