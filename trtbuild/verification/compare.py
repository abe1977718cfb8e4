"""How far one output is from another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtbuild.precisions import TF32_TOLERANCE
from trtbuild.shapes.feeds import Array, is_float
from trtbuild.shapes.ranges import Shape, format_shape
from trtbuild.verification.agreement import Agreement

_OUTLIER = 10
"""One element may be this many tolerances off, relative to the largest expected one."""


@dataclass(frozen=True)
class Difference:
    error: float
    """Floats: the norm of the difference over that of the expected. Others: the share unequal."""
    cosine: float | None = None
    fault: str | None = None
    """Why it fails, if it does."""
    agreement: Agreement | None = None
    """In the task's terms."""


@dataclass(frozen=True)
class Mismatch:
    tensor: str
    node: str
    difference: Difference
    around: list[str]
    """The results of that node and of its neighbours."""
    unchecked: int = 0
    """Tensors before it that could not be watched without hiding the fault."""
    kernel: str | None = None
    """TensorRT's layer, where the fault depends on shape specialisation."""
    fused: list[str] | None = None
    """The other nodes that this kernel does."""
    remedy: str | None = None
    """The `specialization` under which this kernel is right."""


def _may_be_of_no_iteration(actual: Shape, expected: Shape) -> bool:
    """Return whether they differ only as a Loop's scan outputs may, if it never ran.

    ONNX Runtime then gives 0 for each size that is not declared, and one axis if the rank is not.
    """
    is_alike = len(actual) == len(expected) and all(
        e in (a, 0) for a, e in zip(actual, expected, strict=False)
    )
    return actual[:1] == expected[:1] == (0,) and (is_alike or len(expected) == 1)


def compare(actual: Array, expected: Array | None, tolerance: float) -> Difference:
    """Compare two arrays, or with nothing expected, check that every element is finite."""
    if expected is not None and _may_be_of_no_iteration(actual.shape, expected.shape):
        return Difference(0.0)
    if expected is not None and actual.shape != expected.shape:
        shapes = f"{format_shape(actual.shape)}, not {format_shape(expected.shape)}"
        return Difference(np.inf, fault=f"its shape is {shapes}")
    if not is_float(actual.dtype):
        unequal = 0 if expected is None else int(np.count_nonzero(actual != expected))
        share = unequal / max(actual.size, 1)
        # Rounding may reorder near ties, but only in the reduced types.
        fails = share > (tolerance if tolerance > TF32_TOLERANCE else 0)
        return Difference(share, fault=f"{unequal} of {actual.size} differ" if fails else None)

    got = actual.astype(np.float64).ravel()
    if count := np.count_nonzero(np.isnan(got)):
        return Difference(np.inf, fault=f"{count} of {got.size} are NaN")
    want = (
        np.where(np.isfinite(got), got, 0)
        if expected is None
        else expected.astype(np.float64).ravel()
    )
    finite = np.isfinite(got) & np.isfinite(want)
    if count := np.count_nonzero(got[~finite] != want[~finite]):
        return Difference(np.inf, fault=f"{count} of {got.size} are not finite on one side")
    got, want = got[finite], want[finite]
    gap = np.abs(got - want)
    if not gap.any():
        return Difference(0.0, 1.0)
    size, other = float(np.linalg.norm(want)), float(np.linalg.norm(got))
    error = float(np.linalg.norm(gap)) / (size or np.sqrt(want.size))
    cosine = float(got @ want) / (size * other) if size and other else None
    fault = None
    if error > tolerance:
        fault = f"relative error {error:.3g} is above {tolerance:g}"
    elif gap.max() > _OUTLIER * tolerance * (np.abs(want).max() or 1):
        worst = gap.argmax()
        fault = f"one element is {got[worst]:.4g}, not {want[worst]:.4g}"
    return Difference(error, cosine, fault)
