"""What the lowering knows of a graph's tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Ranges, Shape
from trtbuild.shapes.symbolic import Size

_UNKNOWN = 128
"""What is taken to be usual for a size that data decides."""


class Knowledge:
    def __init__(self, model: ir.Model, profile: Ranges) -> None:
        """Find what holds throughout the profile, of the graph as it is now."""
        self.sizes, self._profile = shapes_of(model, profile), profile
        self.bounds, self.opset = self.sizes.bounds(profile), model.opset_imports.get("", 0)

    def usual(self, sizes: Iterable[Size]) -> Shape:
        """Return them at opt, for choices that change only the speed."""
        return tuple(
            max(size, 1) for size in self.sizes.at(sizes, self._profile, lambda _: _UNKNOWN)
        )

    def elements(self, value: ir.Value) -> int:
        return math.prod(self.usual(self.sizes.dims.get(value, ())))

    def contents(self, value: ir.Value) -> Array | None:
        """Return a constant, or sizes. A float that is made from sizes is computed instead."""
        array = self.sizes.contents.get(value)
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        return None if array is None or (is_float and array.dtype == object) else array
