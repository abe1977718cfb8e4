"""A ConvTranspose as a convolution that makes each block of stride x stride pixels as channels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.conv.layouts import Lift
from trtbuild.model.emit import Emitter
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape


@dataclass(frozen=True)
class Blocks:
    strides: Shape
    channels: int
    spare: Shape
    """The rows and columns by which the last blocks reach past the result."""

    @property
    def count(self) -> int:
        return self.strides[0] * self.strides[1] * self.channels

    def spread(self, emit: Emitter, x: ir.Value) -> ir.Value:
        """Emit the image from [N, H, W, count]."""
        (down, across), shape = self.strides, emit("Shape", x)
        if down > 1:
            rows = emit.reshape(x, 0, 0, 0, down, across * self.channels)
            x = emit("Transpose", rows, perm=[0, 1, 3, 2, 4])
        sizes = emit("Mul", emit.slice(shape, 0, 1, 3), [down, across])
        x = emit("Reshape", x, emit("Concat", [0], sizes, [self.channels], axis=0))
        for axis, spare in enumerate(self.spare, 1):
            x = emit.slice(x, axis, 0, -spare) if spare else x
        return x


def as_convolution(x: Operands, weights: Array, lift: Lift) -> tuple[Array, Shape, Blocks]:
    """Return the filters [count, R, S, C] and the pads of that convolution, and its blocks."""
    is_plain = x.attribute("group", 1) == 1 and set(x.attribute("dilations", ())) <= {1}
    expect(is_plain, "it is transposed, and grouped or dilated")
    is_padded = x.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    expect(is_padded and not x.attribute("output_shape"), "its padding is not given")
    strides, pads, _ = lift.window(x, weights.shape[2:])
    more = lift.sizes(x.attribute("output_padding", [0] * (lift.rank - 2)), 0)
    filters = weights.reshape(*weights.shape[:2], *lift.sizes(weights.shape[2:]))
    before, after, spare = list[int](), list[int](), list[int]()
    for n in (1, 0):
        # Pixel a of a block takes the input d places back with tap a + pad + stride * d.
        stride, pad, size = strides[n], pads[n], filters.shape[n + 2]
        least, most = -((stride - 1 + pad) // stride), (size - 1 - pad) // stride
        blocks, short = divmod(pad + pads[n + 2] + stride - size - more[n], stride)
        expect(min(most, -blocks - least) >= 0, "it crops more than it adds")
        taps = np.arange(stride)[:, None] + pad + stride * np.arange(most, least - 1, -1)
        padded = np.insert(filters, size, 0, n + 2)
        filters = padded.take(np.where((taps >= 0) & (taps < size), taps, size), n + 2)
        before, after, spare = [most, *before], [-blocks - least, *after], [short, *spare]
    filters = filters.transpose(2, 4, 1, 3, 5, 0)
    found = Blocks(strides, weights.shape[1], tuple(spare))
    return filters.reshape(found.count, *filters.shape[3:]), (*before, *after), found
