"""The magnitude at which a tensor is clipped, from its histogram, by each method."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trtbuild.compiler.quantisation.levels import to_levels
from trtbuild.precisions import Precision
from trtbuild.shapes.calibration import EDGES, FINITE_BINS, Activation
from trtbuild.shapes.feeds import Array

_PERCENTILE = 99.99
_TRIED = 64 * np.linspace(0, 1, 97)[::-1] ** 2 + 1
"""By how much a range may be narrower than the largest magnitude, the widest last."""
_EVEN_BINS = 2048


def _bins(seen: Activation) -> tuple[Array, Array]:
    """Return the middles and the counts of the bins that hold anything but zeros."""
    held = np.flatnonzero(seen.counts[1 : FINITE_BINS - 1]) + 1
    return np.minimum((EDGES[held] + EDGES[held + 1]) / 2, seen.largest), seen.counts[held]


def _percentile(seen: Activation, precision: Precision) -> float:
    middles, counts = _bins(seen)
    return float(middles[np.searchsorted(counts.cumsum(), counts.sum() * _PERCENTILE / 100)])


def _least_squares(seen: Activation, precision: Precision) -> float:
    middles, counts = _bins(seen)
    limits = seen.largest / _TRIED[::-1]
    scales = limits[:, None] / precision.largest
    steps = (middles / scales).astype(np.float32)
    # A bin may span several levels, so rounding counts by its mean square.
    if precision.levels == "int8":
        spacings: Array = np.ones_like(steps)
    else:
        spacings = to_levels(np.maximum(steps, 2**-6), precision) * 2**-3.5
    rounding = np.minimum(spacings**2 / 12, steps**2)
    squares = np.where(steps > precision.largest, (steps - precision.largest) ** 2, rounding)
    return float(limits[(squares * scales**2 @ counts).argmin()])


def _entropy(seen: Activation, precision: Precision) -> float:
    """Return the range whose levels lose least, by Kullback-Leibler divergence."""
    edges = np.linspace(0, seen.largest, _EVEN_BINS + 1)
    below = np.concatenate([[0, 0], seen.counts[1 : FINITE_BINS - 1].cumsum()])
    even = np.diff(np.interp(edges, EDGES, below))
    even[-1] += below[-1] - even.sum()

    def divergence(end: int) -> float:
        steps = (np.arange(end, dtype=np.float32) + 0.5) * np.float32(precision.largest / end)
        _, level = np.unique(to_levels(steps, precision), return_inverse=True)
        wanted = np.append(even[: end - 1], even[end - 1 :].sum())
        is_held = wanted > 0
        spread = np.bincount(level, even[:end]) / np.maximum(np.bincount(level, is_held), 1)
        p, q = wanted[is_held], np.maximum(spread[level][is_held], 1e-12)
        return float(p @ np.log(p / p.sum() / (q / q.sum())))

    return float(edges[min(range(_EVEN_BINS, 127, -16), key=divergence)])


_METHODS: dict[str, Callable[[Activation, Precision], float]] = {
    "percentile": _percentile,
    "entropy": _entropy,
    "least-squares": _least_squares,
}


def clipping_point(method: str, seen: Activation, precision: Precision) -> float:
    if method == "max" or not len(_bins(seen)[0]):
        return seen.largest
    return _METHODS[method](seen, precision)
