"""What convolution and pooling share: a window that slides over height and width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.spec import Dims, Operator
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import Size

HALF = np.dtype(np.float16)
HALVES = ("float16", "bfloat16")


def up(size: int, step: int) -> int:
    """Return how many steps cover that size."""
    return -(-size // step)


def even(size: int, most: int) -> int:
    """Return the least step that covers `size` in as few steps as `most` does."""
    return up(size, up(size, most))


@dataclass(frozen=True)
class Windowed(Operator):
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    """Top, left, bottom and right."""
    dilations: tuple[int, ...] = (1, 1)

    family = "conv"

    def __post_init__(self) -> None:
        lengths = [*map(len, (self.strides, self.pads, self.dilations))]
        is_valid = lengths == [2, 4, 2] and min(*self.strides, *self.dilations) > 0 <= min(
            self.pads
        )
        self.require(is_valid, "two strides and two dilations above 0, and four pads")

    def is_pointwise(self, window: Sequence[int]) -> bool:
        return (*window, *self.strides, *self.pads) == (1, 1, 1, 1, 0, 0, 0, 0)

    def slid(self, image: Dims, window: Dims) -> list[Size]:
        """Return the result's height and width."""
        sizes = [
            (image[n] + self.pads[n] + self.pads[n + 2] - (window[n] - 1) * self.dilations[n] - 1)
            // self.strides[n]
            + 1
            for n in (0, 1)
        ]
        self.require(
            all(not isinstance(n, int) or n > 0 for n in sizes), "an input as large as its window"
        )
        return sizes

    def taps(self, x: Array, window: Sequence[int], fill: float) -> Iterator[Array]:
        """Yield, for each place in the window, what lies under it at every position."""
        padded = np.pad(x, [(0, 0), self.pads[::2], self.pads[1::2], (0, 0)], constant_values=fill)
        height, width = self.slid(x.shape[1:3], window)
        (down, across), (dy, dx) = self.strides, self.dilations
        for r, s in np.ndindex(*window):
            yield padded[:, r * dy :: down, s * dx :: across][:, :height, :width]

    def axes(self, image: Sequence[int], window: Sequence[int], out: Sequence[int]) -> list[object]:
        """Return the `Axis` structs of window.cuh."""
        return [*map(struct, image, window, out, self.strides, self.pads, self.dilations)]
