"""What is known about an engine without a GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from trtbuild import serial
from trtbuild.artifact.backends import Backend
from trtbuild.artifact.edges import Edges
from trtbuild.artifact.metadata import Metadata
from trtbuild.artifact.quantisation import Quantisation
from trtbuild.artifact.segments import KINDS, Segment, check_flow
from trtbuild.plugins import FUSIONS
from trtbuild.precisions import PRECISIONS
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

if TYPE_CHECKING:
    from trtbuild.plugins.arguments import Tensor

FORMAT = 3
"""An engine has the lowest that can hold it: 2 if it has a branch or a loop, or fetches sizes from
the device; and 3 if its segments share weights."""
PLACES = {"attention": "Attention blocks", "conv": "Convolutions"}
_VERDICTS: dict[bool | None, str] = {True: "fused by TensorRT; ", False: "NOT fused by TensorRT; "}


@dataclass(frozen=True)
class Choice:
    """What the policy chose for one region that a fusion found."""

    family: str
    node: str
    fused: bool
    reason: str
    kind: str | None = None
    """In a tuned engine, the name that it shares with the regions that were decided with it."""


@dataclass(frozen=True)
class Coverage:
    """How much of what an operator of ours is meant for it took over."""

    found: int
    fused: int
    left: dict[str, str]
    """The reason for each of the others."""
    layout_changes: int | None = None
    by_tensorrt: dict[str, bool] | None = None
    """For each of those others, whether the plan's layers show that TensorRT fused it."""

    def by_reason(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for node, reason in self.left.items():
            verdict = _VERDICTS.get((self.by_tensorrt or {}).get(node), "")
            groups.setdefault(verdict + reason, []).append(node)
        return groups


@dataclass(frozen=True)
class Tuning:
    """A call's microseconds both ways, as the mean over the commonest collected shapes."""

    gpu: str
    ours: float
    tensorrt: float


@dataclass(frozen=True)
class KernelUse:
    """An operator of ours at one set of shapes, so that its kernel can be made ready beforehand."""

    operator: str
    attributes: dict[str, Any]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    weights: list[int] | None = None
    """The inputs that are constants."""

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        import numpy as np  # Commands that only read a manifest start without it.

        from trtbuild.plugins.arguments import Tensor

        inputs, outputs = (
            [Tensor(spec.static_shape() or (), np.dtype(spec.dtype)) for spec in side]
            for side in (self.inputs, self.outputs)
        )
        return inputs, outputs


@dataclass(frozen=True)
class Compiled:
    """A cubin or a runtime cache in a bundle, without which it is only slower to start."""

    name: str
    digest: str
    size: int


@dataclass(frozen=True)
class HostCost:
    """What a bundle's host segments cost a call at opt. Each body counts once."""

    share: float
    """Of the multiply-adds."""
    copied: int
    """Bytes, to and from the device."""
    waits: int


@dataclass(frozen=True)
class Verified:
    gpu: str
    cases: int
    tolerance: float
    worst_error: float
    remedies: list[str]


@dataclass(frozen=True)
class Checked:
    """What the default check ran, and found. Errors are the worst, and relative."""

    samples: int
    of: int
    tolerance: float
    cpu_error: float
    unchecked: list[str]
    """What it left out, and why."""
    dropped: list[str]
    """Rewrites that changed the answers."""
    gpu: str | None = None
    """None if the engine has not been run."""
    gpu_error: float | None = None
    remedies: list[str] | None = None
    spread: float | None = None
    """How far rounding noise moves a quantised model's own answers, which sets the tolerance."""


@dataclass(frozen=True)
class Manifest:
    """What is known about an engine; docs/formats.md describes each field."""

    format: int
    backend: Backend
    precision: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    profiles: list[Ranges]
    segments: list[Segment]
    fusions: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FUSIONS, 0))
    targets: tuple[str, ...] = ()
    """GPU architectures. Empty means sm80 and later."""
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict)
    """Node names, by reason."""
    sources: dict[str, str] = field(default_factory=dict)
    """The model and range file, relative to the engine's folder."""
    options: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)
    counts: dict[str, str] | None = None
    """For each padded output, the further int32 output that says how many of its rows are real."""
    detections: list[str] | None = None
    """The outputs that come after NMS."""
    buffers: dict[str, int] | None = None
    """Tensors between segments that have one number share their memory."""
    coverage: dict[str, Coverage] | None = None
    tuning: dict[str, Tuning] | None = None
    kernels: list[KernelUse] | None = None
    verified: Verified | None = None
    specialization: Literal["eager", "none"] | None = None
    """What a session must use, because the engine passed only so."""
    grown_from: int | None = None
    """The elements in the max shapes before the first rebuild at run time."""
    distributions: dict[str, list[list[int]]] | None = None
    """For each axis that varied, the sizes collected and their counts."""
    fp32_share: float | None = None
    """In an FP16 or BF16 engine, the share of the multiply-adds at opt that are in FP32."""
    fp32_cause: str | None = None
    checked: Checked | None = None
    avoided: dict[str, int] | None = None
    """How many nodes were rewritten around each fault of the back end."""
    batched: bool | None = None
    """Whether the first axis is proved to be a batch, whose rows do not affect each other.
    None in a manifest from release 0.1.0.
    """
    unbatched_because: str | None = None
    regions: list[Choice] | None = None
    ranges_digest: str | None = None
    """Of the range file and its statistics, so that `sync` parses them only if they changed."""
    legalised: dict[str, int] | None = None
    """How many nodes of each operator were rewritten into others that the back end has."""
    inexact: list[str] | None = None
    """How each rewrite that changes the arithmetic does so."""
    learnt: Ranges | None = None
    """The ranges of the inner tensors whose sizes only the data decides, headroom included."""
    learnt_growth: int | None = None
    """The factor by which rebuilds at run time have widened those."""
    host_cost: HostCost | None = None
    quantisation: Quantisation | None = None
    edges: Edges | None = None
    """What `--outputs`, `--io-precision` and `--preprocess` changed."""
    metadata: Metadata | None = None
    """The model's own."""
    native_library: str | None = None
    """The name of the library from `plugins compile`, if that runs our operators in this plan."""
    origins: dict[str, list[str]] | None = None
    """For each node that the compiler made, or merged others into, the model's own nodes."""
    warm: list[KernelUse] | None = None
    """What the collected shapes need beyond `kernels`, which are at each profile's opt."""
    spare: list[KernelUse] | None = field(default=None, compare=False, metadata=serial.UNSTORED)
    """What other shapes in the profiles need, from which `build` stores further cubins."""
    tiles: dict[str, list[str]] | None = None
    """The variants that were fastest, by a digest of the problem, the GPU and the sources."""
    compiled: list[Compiled] | None = None
    tuned: dict[str, bool] | None = None
    """Whether `--tune` chose ours, for each family and each kind of region that it measured."""

    def __post_init__(self) -> None:
        names = {spec.name for spec in self.inputs}
        if self.precision not in PRECISIONS:
            raise ValueError(f"there is no precision '{self.precision}'")
        if not self.segments or not self.profiles:
            raise ValueError("it has no segments or no profiles")
        pairs = (self.distributions or {}).values()
        if not all(len(p) == 2 and len(p[0]) == len(p[1]) > 0 < min(p[1]) for p in pairs):
            raise ValueError("a distribution is not sizes and their counts")
        for profile in self.profiles:
            if set(profile) != names or not all(bounds.is_regular() for bounds in profile.values()):
                raise ValueError("a profile does not match the inputs")
        if self.segments[0].inputs is None or type(self.segments[0]) is Segment:
            return  # It is one plan, or `from_json` has yet to read each segment as its kind.
        check_flow(self.segments, names)
        if (
            missing := {*(spec.name for spec in self.outputs), *(self.counts or {}).values()}
            - names
        ):
            raise ValueError(f"no segment makes {', '.join(missing)}")

    @property
    def has_plugins(self) -> bool:
        """Whether a plan holds our Python plugins, and so needs `trtbuild.plugins.register()`."""
        is_plan = self.segments[0].inputs is None
        return is_plan and any(self.fusions.values()) and not self.native_library

    @property
    def weight_bytes(self) -> int:
        """The size of its segments' files, which is nearly all weights."""
        return sum(segment.size for segment in self.segments)

    @property
    def headline(self) -> list[str]:
        """Its precision, size, back end and targets, in words."""
        size = (self.weight_bytes + sum(entry.size for entry in self.compiled or ())) / 2**20
        targets = ", ".join(self.targets) or f"{PRECISIONS[self.precision].oldest} and later"
        return [self.precision.upper(), f"{size:,.1f} MiB", str(self.backend), f"for {targets}"]

    @property
    def spread(self) -> dict[str, dict[int, int]]:
        return {
            name: dict(zip(*pair, strict=False))
            for name, pair in (self.distributions or {}).items()
        }

    def to_json(self) -> str:
        return serial.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Manifest:
        with serial.parsed(
            text, newest=FORMAT, source=source, hint="build the engine again"
        ) as data:
            manifest = serial.convert(data, cls)
            segments = [serial.convert(own, KINDS[own["kind"]]) for own in data["segments"]]
            return replace(manifest, segments=segments)
