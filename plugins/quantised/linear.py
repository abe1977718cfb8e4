from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.quantised.product import Product
from trtbuild.plugins.spec import Dims
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class QuantisedLinear(Product):
    """A linear layer, from x [...,K] and weights [N,K] to [...,N]."""

    def places(self, x: Dims, weights: Dims) -> Dims:
        self.require(x and len(weights) == 2, "an input with channels, and weights of rank 2")
        return x[:-1]

    def rows(self, x: Array, weights: Array) -> Iterator[Array]:
        yield x.reshape(-1, x.shape[-1])

    def geometry(
        self, x: Sequence[int], weights: Sequence[int], out: Sequence[int]
    ) -> list[object]:
        return [struct(size, 1, size, 1, 0, 1) for size in (1, math.prod(x[:-1]))]

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        gated = cls("relu", gated=True, residual="after", levels="int8")
        for x in ((3, 111, 272), (1, 272)):
            yield gated, gated.example(random, x, (288, 272))
        fp8 = cls("gelu_tanh", levels="float8_e4m3fn", keeps_floats=False)
        yield fp8, fp8.example(random, (70, 64), (48, 64), fp8.levels)
