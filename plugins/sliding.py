"""A window that slides over any number of axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.spec import Dims, Operator
from trtbuild.shapes.symbolic import Size


@dataclass(frozen=True)
class Sliding(Operator):
    """Attributes as ONNX has them. One that is left out is all ones, or all zeros."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()

    def axes(self, image: Dims) -> list[tuple[Any, ...]]:
        """Return each axis's size, stride, dilation, and padding before and after."""
        rank = len(image)
        strides, dilations = (given or (1,) * rank for given in (self.strides, self.dilations))
        pads = self.pads or (0,) * 2 * rank
        is_whole = rank and (len(strides), len(dilations), len(pads)) == (rank, rank, 2 * rank)
        self.require(is_whole, "a stride, a dilation and two pads for each axis")
        self.require(min(*strides, *dilations) > 0, "positive strides and dilations")
        return [*zip(image, strides, dilations, pads[:rank], pads[rank:], strict=True)]

    def positions(self, image: Dims, window: Dims) -> list[Size]:
        """Return how many places the window has along each axis."""
        pairs = zip(self.axes(image), window, strict=True)
        return [
            (size + before + after - dilation * (width - 1) - 1) // stride + 1
            for (size, stride, dilation, before, after), width in pairs
        ]

    def layout(self, image: Dims) -> Any:
        """Return `axes` as a struct of five ints an axis."""
        return struct(*itertools.chain(*self.axes(image)))

    def taps(self, image: Dims, window: Sequence[int], positions: Sequence[Any]) -> Iterator[Any]:
        """Yield the index of what each element of the window meets in padded images."""
        axes = self.axes(image)
        for tap in itertools.product(*map(range, window)):
            yield (
                ...,
                *tuple(
                    slice(at * dilation, at * dilation + count * stride, stride)
                    for at, count, (_, stride, dilation, *_) in zip(
                        tap, positions, axes, strict=True
                    )
                ),
            )
