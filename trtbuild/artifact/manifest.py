"""What is known about an engine without a GPU."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from trtbuild import ownership, records
from trtbuild.artifact import bundle
from trtbuild.artifact.backends import Backend
from trtbuild.errors import InputError
from trtbuild.files import os_error, read_text, replacing, sidecar, steady
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

FORMAT = 1
FUSIONS = ("nms", "topk", "fpn", "attention", "conv")
PLACES = {"attention": "Attention blocks", "conv": "Convolutions"}
ENGINE_SUFFIXES = (".engine", ".plan", ".trt", bundle.SUFFIX)
_VERDICTS: dict[bool | None, str] = {True: "fused by TensorRT; ", False: "NOT fused by TensorRT; "}

Precision = Literal["fp32", "fp16", "bf16"]


@dataclass(frozen=True)
class Segment:
    """A single plan has only the first three fields. Sizes are as `symbolic.encode` writes them."""

    kind: Literal["tensorrt", "kernel", "host"]
    digest: str
    """SHA-256 of its file. Two files cannot be replaced at once, so this detects a torn pair."""
    size: int
    inputs: list[str] | None = None
    outputs: list[TensorSpec] | None = None
    carriers: dict[str, Any] | None = None
    """Further inputs, which are never read, and the length that the host gives to each."""
    waits: bool | None = None
    """Whether the host must wait for it to learn the shapes of its outputs."""

    profiles: list[Ranges] | None = None
    sized_by_data: bool | None = None
    """Whether the shapes of a plan's inputs change with the data."""

    operator: str | None = None
    attributes: dict[str, Any] | None = None
    operands: list[TensorSpec] | None = None
    """A kernel's inputs in order, constants included."""
    shape_values: list[list[Any]] | None = None

    reasons: dict[str, str] | None = None
    """Why each node is on the host."""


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
    """Microseconds for a call, as the mean over the commonest collected shapes."""

    gpu: str
    ours: float
    tensorrt: float


@dataclass(frozen=True)
class KernelUse:
    """An operator of ours at a profile's opt, so that its kernel can be made ready beforehand."""

    operator: str
    attributes: dict[str, Any]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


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


@dataclass(frozen=True)
class Manifest:
    format: int
    backend: Backend
    precision: Precision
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

    def __post_init__(self) -> None:
        names = {spec.name for spec in self.inputs}
        if not self.segments or not self.profiles:
            raise ValueError("it has no segments or no profiles")
        for profile in self.profiles:
            if set(profile) != names or not all(bounds.is_regular() for bounds in profile.values()):
                raise ValueError("a profile does not match the inputs")
        if self.segments[0].inputs is None:
            return
        for segment in self.segments:
            if missing := set(segment.inputs or ()) - names:
                raise ValueError(f"no segment makes {', '.join(missing)} before it is read")
            names.update(spec.name for spec in segment.outputs or ())
        if (
            missing := {*(spec.name for spec in self.outputs), *(self.counts or {}).values()}
            - names
        ):
            raise ValueError(f"no segment makes {', '.join(missing)}")

    @property
    def has_plugins(self) -> bool:
        """Whether a plan holds operators of ours, and so needs `trtbuild.plugins.register()`."""
        return self.segments[0].inputs is None and any(self.fusions.values())

    @property
    def spread(self) -> dict[str, dict[int, int]]:
        return {
            name: dict(zip(*pair, strict=False))
            for name, pair in (self.distributions or {}).items()
        }

    def to_json(self) -> str:
        return records.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Manifest:
        return records.loads(cls, text, newest=FORMAT, source=source, hint="build the engine again")


def read_manifest(engine: Path) -> Manifest:
    if not engine.is_file():
        raise InputError(f"no such engine: {engine}", hint="make it with `trtbuild build`")
    if bundle.is_bundle(engine):
        with bundle.opened(engine) as archive:
            return Manifest.from_json(bundle.read_member(archive, bundle.MANIFEST), str(engine))
    beside = sidecar(engine)
    if not beside.is_file():
        raise InputError(
            f"{engine} has no manifest beside it",
            hint=f"copy {beside.name} along with the engine, or build the engine again",
        )
    return Manifest.from_json(read_text(beside), str(beside))


def write_engine(engine: Path, manifest: Manifest, contents: Sequence[bytes]) -> None:
    if bundle.is_bundle(engine):
        with replacing(engine) as (draft,), draft.open("wb") as file:
            pack(file, manifest, contents)
        return
    ownership.check_sidecar(engine)
    with replacing(engine, sidecar(engine)) as drafts:
        drafts[0].write_bytes(contents[0])
        drafts[1].write_bytes(manifest.to_json().encode())


def pack(file: IO[bytes], manifest: Manifest, contents: Sequence[bytes]) -> None:
    kinds = [segment.kind for segment in manifest.segments]
    bundle.write_bundle(file, manifest.to_json(), list(zip(kinds, contents, strict=True)))


def read_engine(engine: Path) -> tuple[Manifest, list[bytes]]:
    with steady(engine):
        manifest = read_manifest(engine)
        return manifest, read_segments(engine, manifest)


def read_segments(engine: Path, manifest: Manifest) -> list[bytes]:
    """Each segment's file, checked against its digest."""
    if not bundle.is_bundle(engine):
        return [read_plan(engine, manifest.segments[0])]
    with bundle.opened(engine) as archive:
        return [
            bundle.read_member(archive, bundle.member(number, segment.kind), segment.digest)
            for number, segment in enumerate(manifest.segments)
        ]


def read_plan(engine: Path, segment: Segment) -> bytes:
    try:
        plan = engine.read_bytes()
    except OSError as error:
        raise os_error(f"read {engine}", error) from error
    if hashlib.sha256(plan).hexdigest() != segment.digest:
        raise InputError(
            f"{engine} is not the engine that its manifest describes",
            "it is truncated or altered, or the two files come from different builds",
            hint="copy both files again, or build the engine again",
        )
    return plan
