"""What the tap has kept of one model, in the forms that a build reads."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import serial
from trtbuild.calibration.tap.ledger import CALLS, Ledger
from trtbuild.calibration.tap.models import ABOUT, COPY, FOLDER
from trtbuild.errors import InputError
from trtbuild.files import file_digest, read_text
from trtbuild.shapes.ranges import Point

if TYPE_CHECKING:
    from trtbuild.calibration.tap.ledger import Key


@dataclass(frozen=True)
class Calls:
    counts: Counter[Point]
    samples: dict[Path, Point]

    def log(self) -> bytes:
        """Return a shape log of the calls that are not among the samples."""
        return b"".join(
            _row(*row) for row in (self.counts - Counter(self.samples.values())).items()
        )


def _row(point: Point, count: int) -> bytes:
    cells: Mapping[str, object] = point.shapes | point.values
    is_taken = any(name.casefold() == "count" for name in cells)  # Then a row is one call.
    return json.dumps(cells if is_taken else {**cells, "count": count}).encode() + b"\n"


@dataclass(frozen=True)
class Recorded:
    folder: Path

    @classmethod
    def under(cls, root: Path) -> list[Recorded]:
        folders = (path.parent for path in sorted(root.glob(f"*/{ABOUT}")))
        return [cls(folder) for folder in folders if FOLDER.fullmatch(folder.name)]

    @property
    def name(self) -> str:
        return self.folder.name.rpartition("-")[0]

    @property
    def copy(self) -> Path:
        return self.folder / COPY

    @property
    def _hint(self) -> str:
        return f"delete {self.folder}, and record again"

    def model(self) -> Path:
        """Return the program's own file if that is still the same, or else the copy."""
        about = self.folder / ABOUT
        with serial.parsed(read_text(about), newest=1, source=str(about), hint=self._hint) as data:
            path, digest = data.get("path"), data.get("digest")
        with suppress(InputError, UnicodeError):  # TOML holds only Unicode.
            if isinstance(path, str) and path.encode() and file_digest(Path(path)) == digest:
                return Path(path)
        return self.copy

    @contextmanager
    def held(self) -> Iterator[Calls]:
        """Yield its calls. No sample is deleted meanwhile."""
        ledger = Ledger(str(self.folder))
        try:
            with ledger.held() as lines:
                points = {offset: _point(key) for offset, (key, _) in lines.items()}
                counts = Counter({points[offset]: count for offset, (_, count) in lines.items()})
                yield Calls(counts, {Path(p): points[line] for p, _, line in ledger.samples()})
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.folder / CALLS} is damaged", hint=self._hint) from error

    def calls(self) -> Calls:
        with self.held() as calls:
            return calls


def _point(key: Key) -> Point:
    shapes = {name: tuple(map(int, shape)) for name, shape, _ in key}
    return Point(shapes, {name: values for name, _, values in key if values is not None})
