"""What a collection knows beyond the ranges, and the pair of files that stores it all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trtbuild import ownership, serial
from trtbuild.errors import InputError
from trtbuild.files import file_digest, joint_digest, read_text, replacing, sidecar, steady
from trtbuild.shapes.pbtxt import format_ranges, read_ranges
from trtbuild.shapes.ranges import Point, Ranges, Shape

FORMAT = 1
LARGEST = 65504 / 4
"""The largest magnitude that is given to FP16. The margin is for data that was not collected."""
SMALLEST = 2.0**-14
"""FP16's smallest normal number. A tensor that lies wholly below it would lose its digits."""


def fits_fp16(magnitude: float) -> bool:
    return magnitude == 0 or SMALLEST <= magnitude <= LARGEST


@dataclass(frozen=True)
class Bin:
    count: int
    shapes: dict[str, Shape]
    values: dict[str, Shape] | None = None


@dataclass(frozen=True)
class Statistics:
    format: int
    model_digest: str
    histogram: list[Bin]
    magnitudes: dict[str, float] = field(default_factory=dict)
    """Each float tensor's largest absolute value, over `measured_samples` of the samples."""
    measured_samples: int = 0
    is_static: bool | None = None
    """True if the model fixes every input's shape, and has no shape tensor."""

    def __post_init__(self) -> None:
        names = {tuple(sorted(entry.shapes)) for entry in self.histogram}
        if len(names) > 1 or any(entry.count < 1 for entry in self.histogram):
            raise ValueError("its histogram is not of one model's samples")

    @property
    def samples(self) -> int:
        return sum(entry.count for entry in self.histogram)

    def counts(self) -> Counter[Point]:
        return Counter({Point(b.shapes, b.values or {}): b.count for b in self.histogram})


def to_bins(counts: Mapping[Point, int]) -> list[Bin]:
    points = sorted(counts, key=Point.sort_key)
    return [Bin(counts[point], point.shapes, point.values or None) for point in points]


@dataclass(frozen=True)
class Collection:
    """A range file's records, and its statistics if it has any (Paddle's files do not)."""

    ranges: Ranges
    statistics: Statistics | None = None

    @property
    def inputs(self) -> list[str]:
        """The model's inputs, if the statistics say which they are."""
        return (
            list(self.statistics.histogram[0].shapes)
            if self.statistics and self.statistics.histogram
            else []
        )

    def check_model(self, digest: str, path: Path) -> None:
        if self.statistics and self.statistics.model_digest != digest:
            raise InputError(f"{path} was collected on another model", hint="use another file")

    @classmethod
    def read(cls, path: Path) -> Collection:
        with steady(path):
            ranges, beside = read_ranges(path), sidecar(path)
            if not beside.exists():
                return cls(ranges)
            text = read_text(beside)
        hint = "delete it, or run `trtbuild collect` again"
        with serial.parsed(text, newest=FORMAT, source=str(beside), hint=hint) as data:
            return cls(ranges, serial.convert(data, Statistics))

    @classmethod
    def read_with_digest(cls, path: Path) -> tuple[Collection, str | None]:
        """Return it and `stored_digest`, or None for that if the files changed meanwhile."""
        before, collection = stored_digest(path), cls.read(path)
        return collection, before if before == stored_digest(path) else None

    def write(self, path: Path) -> None:
        ownership.check_outputs([(path, ownership.RANGES)])
        texts = {path: format_ranges(self.ranges)}
        if self.statistics:
            texts[sidecar(path)] = serial.dumps(self.statistics)
        with replacing(*texts) as staged_files:
            for staged, text in zip(staged_files, texts.values(), strict=True):
                staged.write_bytes(text.encode())
        if not self.statistics:
            sidecar(path).unlink(missing_ok=True)  # It described the ranges just replaced.


def stored_digest(path: Path) -> str:
    """Return the digest of a range file's bytes and of its statistics'."""
    return joint_digest(
        [file_digest(path), *map(file_digest, filter(Path.exists, [sidecar(path)]))]
    )
