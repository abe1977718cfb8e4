"""What a collection knows beyond the ranges, and the files that store it all."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import ownership, serial
from trtbuild.errors import InputError
from trtbuild.files import file_digest, joint_digest, read_text, replacing, sidecar, steady
from trtbuild.shapes.pbtxt import format_ranges, read_ranges
from trtbuild.shapes.ranges import Point, Ranges, Shape

if TYPE_CHECKING:
    from trtbuild.shapes.calibration import Calibration

FORMAT = 1
CALIBRATION_MARK = b"trtbuild calibration 1\n"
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
    calibration: str | None = None
    """The digest of the calibration file, if there is one."""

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
    calibration: Callable[[], Calibration] | None = field(
        default=None, compare=False, repr=False, metadata=serial.UNSTORED
    )
    """Returns what `--calibrate` kept. Its file is read only then."""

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
            statistics = serial.convert(data, Statistics)
        if not (digest := statistics.calibration):
            return cls(ranges, statistics)
        return cls(ranges, statistics, functools.partial(_read_calibration, path, digest))

    @classmethod
    def read_with_digest(cls, path: Path) -> tuple[Collection, str | None]:
        """Return it and `stored_digest`, or None for that if the files changed meanwhile."""
        before, collection = stored_digest(path), cls.read(path)
        return collection, before if before == stored_digest(path) else None

    def write(self, path: Path) -> None:
        ownership.check_outputs([(path, ownership.RANGES)])
        files, beside = {path: format_ranges(self.ranges).encode()}, calibration_file(path)
        if self.statistics:
            digest = None
            if self.calibration:
                ownership.require_ours(beside, is_calibration)
                files[beside] = CALIBRATION_MARK + self.calibration().encoded()
                digest = hashlib.sha256(files[beside]).hexdigest()
            files[sidecar(path)] = serial.dumps(
                replace(self.statistics, calibration=digest)
            ).encode()
        with replacing(*files) as staged_files:
            for staged, data in zip(staged_files, files.values(), strict=True):
                staged.write_bytes(data)
        if not self.statistics:
            sidecar(path).unlink(missing_ok=True)  # It described the ranges just replaced.
        if beside not in files and is_calibration(beside):
            beside.unlink()


def calibration_file(path: Path) -> Path:
    return path.with_name(path.name + ".calib")


def is_calibration(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(CALIBRATION_MARK)) == CALIBRATION_MARK
    return False


def _read_calibration(path: Path, digest: str) -> Calibration:
    from trtbuild.shapes.calibration import Calibration  # It imports NumPy.

    return Calibration.read(calibration_file(path), digest)


def stored_digest(path: Path) -> str:
    """Return the digest of a range file's bytes and of its statistics'."""
    return joint_digest(
        [file_digest(path), *map(file_digest, filter(Path.exists, [sidecar(path)]))]
    )
