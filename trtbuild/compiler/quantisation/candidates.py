"""The scalings that are worth trying on a layer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trtbuild.artifact.quantisation import Scaling
from trtbuild.compiler.quantisation.levels import scale_for
from trtbuild.compiler.quantisation.operands import Weights, packed
from trtbuild.compiler.quantisation.scales import clipping_point
from trtbuild.options.build import BuildOptions
from trtbuild.shapes.calibration import Activation

_STRENGTHS = (0.5, 0.75)
"""SmoothQuant's alpha: the share of the outliers that moves into the weights."""
_LEAST_FACTOR = 2.0**-10


def candidates(
    seen: Activation, weights: Weights | None, options: BuildOptions
) -> Iterator[Scaling]:
    """Yield them, with first the one to take if there are no samples to choose by."""
    precision, is_integer = options.number_format, options.number_format.levels == "int8"
    by_input = weights.largest_by_input() if weights else None
    has_channels = by_input is not None and len(by_input) == len(seen.maxima)
    means = packed(seen.means) if has_channels else None
    automatic = ["least-squares", "max"] if is_integer else ["max"]
    methods = automatic if options.calib_method == "auto" else [options.calib_method]
    scales: dict[float, str] = {}
    for method in methods:
        scales.setdefault(
            float(scale_for(clipping_point(method, seen, precision), precision)), method
        )
    yield from (Scaling(method, scale, None, means) for scale, method in scales.items())
    if by_input is None or not (has_channels and is_integer and options.smoothing):
        return
    if not (seen.largest and by_input.any()):
        return
    # A channel that was quiet in the samples may be as loud as a usual one on other data.
    maxima = np.maximum(seen.maxima, max(np.median(seen.maxima), seen.largest * _LEAST_FACTOR))
    by_input = np.maximum(by_input, by_input.max() * _LEAST_FACTOR)
    for strength in _STRENGTHS:
        sizes = maxima**strength / by_input ** (1 - strength)
        factors = np.maximum(sizes.min() / sizes, _LEAST_FACTOR).astype(np.float16)
        scale = float(scale_for((maxima * factors).max(), precision))
        yield Scaling(f"smoothed by {strength}", scale, packed(factors), means)
