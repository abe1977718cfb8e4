"""An engine's segments: a tagged union of plans, kernels and parts that run on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

Kind = Literal["tensorrt", "kernel", "host"]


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
    """Whether the shapes of its inputs change with the data."""


@dataclass(frozen=True, kw_only=True)
class KernelSegment(Segment):
    kind: Kind = "kernel"
    operator: str
    attributes: dict[str, Any]
    operands: list[TensorSpec]
    """Its inputs in order, constants included."""
    shape_values: list[list[Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class HostSegment(Segment):
    kind: Kind = "host"
    reasons: dict[str, str]
    """Why each node is on the host."""


KINDS: dict[Kind, type[Segment]] = {k.kind: k for k in (PlanSegment, KernelSegment, HostSegment)}
