from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.conv.window import HALF, HALVES
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array

MOST_PARTS = 64


@dataclass(frozen=True)
class JoinChannels(Operator):
    """A Concat along NHWC channels, with each input first enlarged by repeating pixels."""

    factors: tuple[int, ...] = (1,)

    family = "conv"

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = len(set(dtypes)) == 1 and dtypes[0].name in HALVES
        self.require(
            is_typed and len(dtypes) == len(self.factors),
            "a float16 input for each factor, or a bfloat16 one",
        )
        self.require(0 < len(dtypes) <= MOST_PARTS and min(self.factors) > 0, "factors above 0")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        is_packed = all(
            len(shape) == 4 and may_equal(shape[3] // 8 * 8, shape[3]) for shape in shapes
        )
        self.require(is_packed, "inputs of rank 4, with channels in multiples of 8")
        sizes = [(n, h * f, w * f) for (n, h, w, _), f in zip(shapes, self.factors, strict=True)]
        self.require(all(all(map(may_equal, own, sizes[0])) for own in sizes), "inputs of one size")
        return [(*sizes[self.factors.index(min(self.factors))], sum(shape[3] for shape in shapes))]

    def reference(self, *inputs: Array) -> list[Array]:
        pairs = zip(inputs, self.factors, strict=True)
        return [np.concatenate([x.repeat(f, 1).repeat(f, 2) for x, f in pairs], 3)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("conv/join.cu", COUNT=len(inputs))

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (out,), pairs = outputs, zip(inputs, self.factors, strict=True)
        parts = struct(*(struct(x, x.shape[3] // 8, factor) for x, factor in pairs))
        sizes = out.shape[0] * out.shape[1], out.shape[2], out.shape[3] // 8
        gpu("join", -(-out.size // 2048), 256, parts, out, *sizes, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        shapes = (2, 5, 7, 16), (2, 15, 21, 8), (2, 15, 21, 24)
        yield cls((3, 1, 1)), [random.standard_normal(shape).astype(HALF) for shape in shapes]
