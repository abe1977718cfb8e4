"""A rough estimate of the microseconds that our convolution saves over TensorRT's on Hopper."""

from __future__ import annotations

from trtbuild.compiler.fusions.conv.convolutions import Layer
from trtbuild.compiler.fusions.conv.layouts import Layouts
from trtbuild.plugins.conv import narrow, tiling

EXCITATION = 10.0
"""TensorRT launches four kernels for a squeeze-and-excitation."""
_MOVED = 1.2e6
"""Elements that are read or written in a microsecond."""
_RATES = {
    "hopper": (260e6, 130e6),
    "portable": (80e6, 130e6),
    "unpacked": (20e6, 50e6),
    "stem": (80e6, 40e6),
    "narrow": (15e6, 5e6),
    "direct": (2e6, 3e6),
}
"""Products summed in a microsecond, by each of our kernels and by TensorRT in its place."""


def _kernel(layer: Layer) -> str:
    conv, filters = layer.operator, layer.filters.shape
    if conv.groups == 1 and tiling.is_stem(conv, filters):
        return "stem"
    if conv.groups > 1 and narrow.suits(filters, conv.groups):
        return "narrow"
    if tiling.suits_hopper(conv, filters, conv.groups):
        return "hopper"
    if conv.groups > 1 and filters[3] < 8:
        return "direct"
    return "unpacked" if filters[3] % 8 else "portable"


def saving(layer: Layer, layouts: Layouts, given: int, made: int) -> float:
    """Return it for a layer that reads and writes that many elements."""
    products, moving = made * layer.filters[0].size, (given + made) / _MOVED
    ours, theirs = (products / rate for rate in _RATES[_kernel(layer)])
    # Leaving it to TensorRT takes a change of layout after it, and inside a region one before it.
    changes = 2 * (made + given * layouts.has(layer.image)) / _MOVED
    return (
        2 + max(1.3 * moving, theirs) - max(moving, ours) + changes + 4 * layouts.has(layer.image)
    )
