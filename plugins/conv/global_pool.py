from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv.window import HALF, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import ALL_FLOATS, Dims, DType, Operator, Tensors
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

THREADS, MOST_PARTS = 512, 32
_ONE_BLOCK = 96 << 10
"""The bytes that a block reads in about the time of another launch, if each load were of 16."""


def parts_of(processors: int, blocks: int, bytes_each: int) -> int:
    """Return into how many parts to cut each image, where whole ones would make those blocks."""
    return max(min(2 * processors // max(blocks, 1), bytes_each >> 14, MOST_PARTS), 1)


@dataclass(frozen=True)
class GlobalPool(Operator):
    """The mean or the maximum of each channel, from [N, H, W, C] to [N, 1, 1, C]."""

    mode: str = "mean"

    family = "conv"

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and dtypes[0].name in ALL_FLOATS, "one input of floats")
        self.require(self.mode in ("mean", "max"), "the mode mean or max")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == 4, "an input of rank 4")
        return [(shapes[0][0], 1, 1, shapes[0][3])]

    def reference(self, *inputs: Array) -> list[Array]:
        x = inputs[0].astype(np.float64)
        reduce = functools.partial(x.max, initial=-np.inf) if self.mode == "max" else x.mean
        return [reduce((1, 2), keepdims=True).astype(inputs[0].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        (x,) = inputs
        width, (batch, *image, channels) = (
            1 if x.shape[3] % 8 or x.dtype.itemsize > 2 else 8,
            map(usual, x.shape),
        )
        blocks, each = (
            batch * up(channels, 8 * width),
            16 * image[0] * image[1] * min(channels // width, 8),
        )
        parts = parts_of(usual(device.processors), blocks, each) if each > _ONE_BLOCK else 1
        program = Program.of(
            "conv/global_pool.cu", T=x.dtype, WIDTH=width, IS_MAX=self.mode == "max"
        )
        return [program.launched(parts=n) for n in (parts, 1 if parts > 1 else 3)]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        batch, height, width, channels = inputs[0].shape
        return batch.bit_length(), (height * width).bit_length(), channels

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * MOST_PARTS * outputs[0].size]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x,), (out,), given = inputs, outputs, gpu.program.constants
        (batch, height, width, channels), parts = x.shape, given["parts"]
        packs = channels // given["WIDTH"]
        blocks, sizes = batch * up(packs, 8), (height * width, packs)
        if parts == 1:
            return gpu("whole", blocks, THREADS, x, out, *sizes, pdl=True)
        gpu("squeeze", blocks * parts, THREADS, x, *scratch, *sizes, parts, pdl=True)
        return gpu(
            "gather", batch * up(channels, 8), THREADS, *scratch, out, parts, channels, pdl=True
        )

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        yield cls(), [random.standard_normal((3, 19, 11, 72)).astype(HALF)]
        yield cls("max"), [random.standard_normal((2, 1, 2, 13), np.float32)]
