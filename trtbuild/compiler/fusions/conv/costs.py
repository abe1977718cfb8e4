"""A rough estimate of the microseconds that our convolution saves over TensorRT's on Hopper."""

from __future__ import annotations

from trtbuild.compiler.fusions.conv.convolutions import Layer
from trtbuild.compiler.fusions.conv.layouts import Layouts
from trtbuild.plugins.conv import narrow, tiling

EXCITATION = 10.0
"""TensorRT launches four kernels for a squeeze-and-excitation."""
_MOVED = 1.2e6
"""Elements that are read or written in a microsecond."""
_THEIRS = {"dense": 130e6, "narrow": 5e6}
_OURS = {"hopper": 260e6, "portable": 80e6, "unpacked": 20e6, "narrow": 15e6, "direct": 2e6}
"""Products that are summed in a microsecond."""


def _kernel(layer: Layer) -> str:
    conv, filters = layer.operator, layer.filters.shape
    if conv.groups > 1 and narrow.suits(filters, conv.groups):
        return "narrow"
    if tiling.suits_hopper(conv, filters, conv.groups):
        return "hopper"
    if conv.groups > 1 and filters[3] < 8:
        return "direct"
    is_stem = conv.groups == 1 and tiling.is_stem(conv, filters)
    return "portable" if is_stem or filters[3] % 8 == 0 else "unpacked"


def saving(layer: Layer, layouts: Layouts, given: int, made: int) -> float:
    """Return it for a layer that reads and writes that many elements."""
    products, moving = made * layer.filters[0].size, (given + made) / _MOVED
    kind = "narrow" if layer.operator.groups > 1 and layer.filters.shape[3] <= 16 else "dense"
    ours = 2.5 + max(moving, products / _OURS[_kernel(layer)])
    theirs = 4.5 + max(1.3 * moving, products / _THEIRS[kind])
    # Inside a region, leaving it to TensorRT takes a change of layout on each side.
    return theirs - ours + (4 + 2 * moving) * layouts.has(layer.image)
