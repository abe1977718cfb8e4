"""An engine's segments: a tagged union of plans, kernels, host parts, branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

Kind = Literal["tensorrt", "kernel", "host", "branch", "loop"]


@dataclass(frozen=True, kw_only=True)
class Segment:
    """What all kinds have. An engine that is one plan has only the first three fields."""

    kind: Kind
    digest: str
    """SHA-256 of its file. Two files cannot be replaced at once, so this detects a torn pair."""
    size: int
    inputs: list[str] | None = None
    outputs: list[TensorSpec] | None = None
    carriers: dict[str, Any] | None = None
    """Its shape-only inputs, each with its length as `symbolic.encode` writes it."""
    waits: bool | None = None
    """Whether the host must wait for it to learn the shapes of its outputs."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            """Give None for another kind's field, as release 0.1.0 did."""
            owners = [kind for kind in KINDS.values() if name in kind.__dataclass_fields__]
            if not owners or name in self.__dataclass_fields__:
                raise AttributeError(name)


@dataclass(frozen=True, kw_only=True)
class PlanSegment(Segment):
    kind: Kind = "tensorrt"
    profiles: list[Ranges] | None = None
    sized_by_data: bool | None = None
    """Whether the shapes of its inputs change with the data, or at each step as a cache's do."""


@dataclass(frozen=True, kw_only=True)
class KernelSegment(Segment):
    kind: Kind = "kernel"
    operator: str
    attributes: dict[str, Any]
    operands: list[TensorSpec]
    """Its inputs in order, constants included."""
    shape_values: list[list[Any]] | None = None
    node: str | None = None
    """Its node's name in the compiled graph."""
    shared: dict[str, tuple[str, str]] | None = None
    """For each constant that an earlier segment holds, its digest and the position there."""


@dataclass(frozen=True, kw_only=True)
class HostSegment(Segment):
    kind: Kind = "host"
    reasons: dict[str, str]
    """Why each node is on the host."""


@dataclass(frozen=True)
class Body:
    """A branch, or a loop's body. Its segments follow those of the body before it."""

    length: int
    """How many segments it has, those of any bodies inside it included."""
    inputs: list[TensorSpec]
    """A loop's counter, its condition, and then its state."""
    outputs: list[str]
    """As in ONNX, but a loop's condition is "" if only its trip count ends it."""


@dataclass(frozen=True, kw_only=True)
class ControlSegment(Segment):
    """An If or a Loop, which the host steers. Its file holds its constant operands."""

    operands: list[TensorSpec]
    """The node's inputs in order, with "" as the name of one that is left out."""
    shape_values: list[list[Any]]
    """For a condition or a trip count, its value if the host can work that out."""
    bodies: list[Body]
    empty_rows: list[list[Any]] | None = None
    """For each scan output, the dims of a row if there are none."""


@dataclass(frozen=True, kw_only=True)
class BranchSegment(ControlSegment):
    kind: Kind = "branch"


@dataclass(frozen=True, kw_only=True)
class LoopSegment(ControlSegment):
    kind: Kind = "loop"


KINDS: dict[Kind, type[Segment]] = {
    k.kind: k for k in (PlanSegment, KernelSegment, HostSegment, BranchSegment, LoopSegment)
}


def check_flow(segments: Sequence[Segment], known: set[str]) -> None:
    """Add what the segments make to `known`, or raise ValueError if one reads what is not there."""

    def require(names: Iterable[str], among: set[str]) -> None:
        if missing := set(names) - among:
            raise ValueError(f"no segment makes {', '.join(missing)} before it is read")

    for segment, inner in nested(segments):
        require(segment.inputs or (), known)
        for body, own in (
            zip(segment.bodies, inner, strict=True) if isinstance(segment, ControlSegment) else ()
        ):
            check_flow(own, inside := known | {spec.name for spec in body.inputs})
            require(filter(None, body.outputs), inside)
        known.update(spec.name for spec in segment.outputs or ())


def nested(segments: Sequence[Segment]) -> Iterator[tuple[Segment, list[Sequence[Segment]]]]:
    """Yield the outermost segments, each with those of its bodies."""
    rest = iter(segments)
    for segment in rest:
        bodies = segment.bodies if isinstance(segment, ControlSegment) else ()
        inner: list[Sequence[Segment]] = [[*itertools.islice(rest, body.length)] for body in bodies]
        if [*map(len, inner)] != [body.length for body in bodies]:
            raise ValueError("a body has fewer segments than it should")
        yield segment, inner
