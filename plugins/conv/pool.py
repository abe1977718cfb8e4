from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.conv.window import HALF, HALVES, Windowed
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Tensors
from trtbuild.shapes.feeds import Array

MODES = ("max", "mean", "mean_with_padding")


@dataclass(frozen=True)
class Pool(Windowed):
    """A MaxPool or an AveragePool over [N, H, W, C]."""

    window: tuple[int, ...] = (2, 2)
    mode: str = "max"

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and dtypes[0].name in HALVES, "one float16 or bfloat16 input")
        self.require(
            self.mode in MODES and len(self.window) == 2, f"a window of two, and a mode in {MODES}"
        )
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == 4, "an input of rank 4")
        batch, *image, channels = shapes[0]
        return [(batch, *self.slid(image, self.window), channels)]

    def reference(self, *inputs: Array) -> list[Array]:
        x, dtype = inputs[0].astype(np.float32), inputs[0].dtype
        if self.mode == "max":
            return [functools.reduce(np.maximum, self.taps(x, self.window, -np.inf)).astype(dtype)]
        ones = self.taps(np.ones_like(x[..., :1]), self.window, self.mode == "mean_with_padding")
        return [np.divide(sum(self.taps(x, self.window, 0)), sum(ones)).astype(dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        width, (r, s) = 1 if inputs[0].shape[3] % 8 else 8, self.window
        return Program.of(
            "conv/pool.cu", T=inputs[0].dtype, WIDTH=width, R=r, S=s, IS_MAX=self.mode == "max"
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x,), (out,), width = inputs, outputs, gpu.program.constants["WIDTH"]
        sizes = (
            x.shape[0],
            x.shape[3] // width,
            *self.axes(x.shape[1:3], self.window, out.shape[1:3]),
        )
        blocks = -(-out.size // (256 * width))
        gpu("pool", blocks, 256, x, out, *sizes, self.mode == "mean_with_padding", pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for mode, channels in zip(MODES, (24, 5, 8), strict=True):
            x = random.standard_normal((2, 19, 11, channels)).astype(HALF)
            yield cls((2, 1), (1, 0, 1, 1), (1, 1), (3, 2), mode), [x]
