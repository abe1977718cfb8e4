from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import Argument
from trtbuild.plugins.conv.tiling import corners, suits_hopper
from trtbuild.plugins.conv.window import Windowed
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.quantised.product import Product
from trtbuild.plugins.spec import Dims, Tensor
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class QuantisedConv(Product, Windowed):
    """A convolution, from x [N,H,W,C] and filters [K,R,S,C] to [N,P,Q,K]. It pads with level 0."""

    def places(self, x: Dims, weights: Dims) -> Dims:
        self.require(len(x) == len(weights) == 4, "an input and filters of rank 4")
        return (x[0], *self.slid(x[1:3], weights[1:3]))

    def rows(self, x: Array, weights: Array) -> Iterator[Array]:
        return (tap.reshape(-1, x.shape[-1]) for tap in self.taps(x, weights.shape[1:3], 0))

    def geometry(
        self, x: Sequence[int], weights: Sequence[int], out: Sequence[int]
    ) -> list[object]:
        return self.axes(x[1:3], weights[1:3], out[1:3])

    def pixels(self, x: Tensor, window: Sequence[int], tile: Sequence[int]) -> Argument | None:
        if (*window, *self.strides, *self.pads) == (1, 1, 1, 1, 0, 0, 0, 0):
            return None
        pairs = replace(x, shape=(*x.shape[:3], x.shape[3] // 2))
        return Launcher.pixel_map(pairs, corners(self, window), self.strides, tile)

    def suits_tma(self, weights: Sequence[int]) -> bool:
        return suits_hopper(self, weights)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        conv = cls((2, 1), (1, 2, 0, 1), (1, 2), "relu", residual="before", residual_scale=0.02)
        conv = replace(conv, levels="int8", zero_point=3, keeps_floats=False)
        yield conv, conv.example(random, (2, 23, 19, 48), (80, 3, 2, 48), "int8", "int8")
