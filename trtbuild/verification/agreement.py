"""How far two outputs agree in the task's terms: top classes, rows' cosines and detections."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from trtbuild.shapes.feeds import Array, is_float

_BLOCK = 1 << 20
"""The elements that are upcast at once."""


@dataclass(frozen=True)
class Share:
    same: int
    of: int

    def __str__(self) -> str:
        tenths = 1000 * self.same // self.of if self.of else 1000  # Down, so that 100% means all.
        return f"{self.same:,} of {self.of:,} ({tenths / 10:g}%)"


@dataclass(frozen=True)
class Agreement:
    """What does not apply to an output is None."""

    top_class: Share | None = None
    """The rows whose largest element is at the same place, or for integers the equal elements."""
    row_cosine: float | None = None
    """The lowest among the rows."""
    detections: Share | None = None
    """Those that have a match."""


def agreement(actual: Array, expected: Array, axis: int | None = None) -> Agreement | None:
    """Compare the rows along `axis`: by default the last, or the second if there are 4 or more."""
    if actual.shape != expected.shape or not actual.size:
        return None
    if expected.dtype.kind in "biu":
        return Agreement(Share(int(np.count_nonzero(actual == expected)), actual.size))
    if not is_float(expected.dtype) or not actual.ndim:
        return None
    axis = (1 if actual.ndim > 3 else -1) if axis is None else axis
    if not -actual.ndim <= axis < actual.ndim or (width := actual.shape[axis]) < 2:
        return None
    got, want = (np.moveaxis(x, axis, -1).reshape(-1, width) for x in (actual, expected))
    step = max(_BLOCK // width, 1)
    blocks = (slice(start, start + step) for start in range(0, len(got), step))
    return total(_rows(got[b].astype(np.float64), want[b].astype(np.float64)) for b in blocks)


def _rows(got: Array, want: Array) -> Agreement:
    chosen = np.take_along_axis(want, got.argmax(1, keepdims=True), 1)[:, 0]
    is_same = (chosen == want.max(1)) & ~np.isnan(got).any(1)  # Either of two tied classes will do.
    is_masked = np.isinf(want) & (got == want)
    got, want = np.where(is_masked, 0, got), np.where(is_masked, 0, want)
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1)
        cosines = np.nan_to_num((got * want).sum(1) / sizes, nan=0, posinf=0, neginf=0)
    lowest = np.where((got == want).all(1), 1, cosines).min()
    return Agreement(Share(int(is_same.sum()), len(got)), float(min(lowest, 1)))


def total(parts: Iterable[Agreement | None]) -> Agreement | None:
    def added(shares: Iterable[Share | None]) -> Share | None:
        known = [*filter(None, shares)]
        return Share(sum(s.same for s in known), sum(s.of for s in known)) if known else None

    if not (found := [*filter(None, parts)]):
        return None
    lowest = min((a.row_cosine for a in found if a.row_cosine is not None), default=None)
    return Agreement(added(a.top_class for a in found), lowest, added(a.detections for a in found))


def tabulated(outputs: Mapping[str, Agreement]) -> list[list[str]]:
    """Return headings and a row for each output, in the columns that apply to any."""
    rows: list[tuple[object, ...]] = [
        ("output", "same top class", "lowest cosine of a row", "matched detections")
    ]
    for name, found in outputs.items():
        cosine = None if found.row_cosine is None else f"{found.row_cosine:.6f}"
        rows.append((name, found.top_class, cosine, found.detections))
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [[str(cell or "-") for cell in row] for row in zip(*columns, strict=True)]
