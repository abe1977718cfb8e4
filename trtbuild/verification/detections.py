"""Compare detections as sets: rounding reorders near ties, and that is no fault."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.shapes.feeds import Array, Feed, is_float
from trtbuild.verification.agreement import Agreement, Share
from trtbuild.verification.compare import Difference

_WIDE = 64
"""A column with more numbers than this, such as a mask, is compared only once rows are paired."""


@dataclass(frozen=True)
class Criteria:
    """How near two detections must be to match. Integers, such as labels, must be equal."""

    iou: float
    gap: float
    """For scores and other floats. Beyond 1, it is relative to the largest expected one."""
    wide_gap: float
    """The same, for a mask's worst element."""

    @classmethod
    def at(cls, tolerance: float) -> Criteria:
        # In reduced types a box may move by a pixel, and its mask's edge with it.
        wide_gap = 10 * tolerance if tolerance <= 1e-3 else np.inf
        return cls(1 - max(0.01, 5 * tolerance), min(10 * tolerance, 0.1), wide_gap)


def _is_boxes(array: Array) -> bool:
    return is_float(array.dtype) and array.ndim in (2, 3) and array.shape[-1] == 4


def _iou(box: Array, others: Array) -> Array:
    low, high = np.minimum(others[:, :2], others[:, 2:]), np.maximum(others[:, :2], others[:, 2:])
    own_low, own_high = np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])
    shared = np.clip(np.minimum(high, own_high) - np.maximum(low, own_low), 0, None).prod(1)
    either = (high - low).prod(1) + (own_high - own_low).prod() - shared
    is_same = np.isclose(others, box, 1e-5, 1e-4).all(1)  # For boxes with next to no area.
    return np.where(is_same, 1.0, shared / np.maximum(either, 1e-30))


def matched(actual: Sequence[Array], expected: Sequence[Array], criteria: Criteria) -> int:
    """Return how many rows can be paired off. The arrays are the columns of two tables."""

    def keys(columns: Sequence[Array]) -> list[bytes]:
        exact = [c.astype(np.int64) for c in columns if not is_float(c.dtype)]
        return [b"".join(c[row].tobytes() for c in exact) for row in range(len(columns[0]))]

    free: dict[bytes, list[int]] = {}
    for row, key in enumerate(keys(actual)):
        free.setdefault(key, []).append(row)
    floats = [
        (got.reshape(len(got), -1), want.reshape(len(want), -1), max(float(np.abs(want).max()), 1))
        for got, want in zip(actual, expected, strict=True)
        if is_float(want.dtype) and got.size and want.size
    ]
    pairs = 0
    for row, key in enumerate(keys(expected)):
        rows = np.array(free.get(key, ()), int)
        for got, want, scale in sorted(floats, key=lambda column: column[1].shape[1]):
            ours, theirs = got[rows].astype(np.float32), want[row].astype(np.float32)
            if len(theirs) == 4:
                likeness = _iou(theirs, ours)
                rows = rows[np.argsort(-likeness)][np.sort(-likeness) <= -criteria.iou]
            else:
                gaps = np.abs(ours - theirs) / scale
                worst = criteria.wide_gap if len(theirs) > _WIDE else criteria.gap
                is_near = np.linalg.norm(gaps, axis=1) <= 4 * criteria.gap * max(
                    float(np.linalg.norm(theirs / scale)), 1
                )
                rows = rows[(gaps.max(1) <= worst) & is_near]
        if len(rows):
            free[key].remove(rows[0])
            pairs += 1
    return pairs


def _tables(actual: Feed, expected: Feed, names: Collection[str]) -> Iterator[list[str]]:
    """Yield neighbouring outputs with as many rows, and with one column of boxes at most."""
    table: list[str] = []
    for name in (name for name in expected if name in names and name in actual):
        got, want = actual[name], expected[name]
        if not want.ndim or got.shape[1:] != want.shape[1:] or got.ndim != want.ndim:
            continue
        differs = table and (len(got), len(want)) != (
            len(actual[table[0]]),
            len(expected[table[0]]),
        )
        if differs or (_is_boxes(want) and any(_is_boxes(expected[other]) for other in table)):
            yield table
            table = []
        table.append(name)
    yield from [table] if table else []


def compare_detections(
    actual: Feed, expected: Feed, names: Collection[str], tolerance: float
) -> Mapping[str, Difference]:
    """Compare those outputs that are tables. The error is the share of rows with no partner."""
    found: dict[str, Difference] = {}
    for table in _tables(actual, expected, names):
        sides, miscounted = [[side[name] for name in table] for side in (actual, expected)], 0
        real = None
        batched = next((c.shape[:2] for c in sides[1] if _is_boxes(c) and c.ndim == 3), None)
        if (
            batched and len(sides[0][0]) == batched[0]
        ):  # Padded to [B,M], with a count for each image.
            images = np.repeat(np.arange(batched[0]), batched[1])
            counts = [(a, b) for a, b in zip(*sides, strict=True) if b.shape[:2] != batched]
            miscounted = sum(np.abs(a - b).sum() for a, b in counts)
            real = int(np.maximum(*counts[0]).sum()) if counts else None
            sides = [
                [
                    images,
                    *(c.reshape(len(images), *c.shape[2:]) for c in side if c.shape[:2] == batched),
                ]
                for side in sides
            ]
        rows = max(len(side[0]) for side in sides)
        unmatched = max(rows - matched(sides[0], sides[1], Criteria.at(tolerance)), miscounted)
        share = float(unmatched / max(rows, 1))
        fault = (
            f"{unmatched} of {rows} detections have no match"
            if share > max(0.01, 5 * tolerance)
            else None
        )
        if any(is_float(column.dtype) and np.isnan(column).any() for column in sides[0]):
            share, fault = np.inf, "some detections hold NaN"
        of = rows if real is None else real  # Padding matches too, but is no detection.
        agreement = Agreement(detections=Share(max(of - int(unmatched), 0), of))
        found |= dict.fromkeys(table, Difference(share, fault=fault, agreement=agreement))
    return found
