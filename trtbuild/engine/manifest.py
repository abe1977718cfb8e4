"""What is known about an engine without a GPU."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trtbuild import records
from trtbuild.engine.backends import Backend
from trtbuild.errors import InputError
from trtbuild.files import os_error, read_text, sidecar
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

FORMAT = 1
FUSIONS = ("nms", "topk", "fpn", "attention", "conv")
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")

Precision = Literal["fp32", "fp16", "bf16"]


@dataclass(frozen=True)
class Segment:
    kind: Literal["tensorrt"]
    digest: str
    """SHA-256 of the plan. Two files cannot be replaced at once, so this detects a torn pair."""
    size: int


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

    def __post_init__(self) -> None:
        names = {spec.name for spec in self.inputs}
        if not self.segments or not self.profiles:
            raise ValueError("it has no segments or no profiles")
        for profile in self.profiles:
            if set(profile) != names or not all(bounds.is_regular() for bounds in profile.values()):
                raise ValueError("a profile does not match the inputs")

    def to_json(self) -> str:
        return records.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Manifest:
        return records.loads(cls, text, newest=FORMAT, source=source, hint="build the engine again")


def read_manifest(engine: Path) -> Manifest:
    if not engine.is_file():
        raise InputError(f"no such engine: {engine}", hint="make it with `trtbuild build`")
    beside = sidecar(engine)
    if not beside.is_file():
        raise InputError(
            f"{engine} has no manifest beside it",
            hint=f"copy {beside.name} along with the engine, or build the engine again",
        )
    return Manifest.from_json(read_text(beside), str(beside))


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
