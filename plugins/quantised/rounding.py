"""Rounding to levels where no epilogue does it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.conv.window import Windowed
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.levels import LEVELS, as_floats, number_of_levels, quantised
from trtbuild.plugins.spec import (
    ALL_FLOATS,
    FLOAT32,
    Dims,
    DType,
    Operator,
    Tensors,
    blocks,
    may_equal,
)
from trtbuild.shapes.feeds import Array


def fused_multiply_add(x: Array, factor: Array | float, term: Array | float) -> Array:
    """Return `fmaf` of float32s, whose product a float64 holds exactly."""
    if not np.any(term):
        return np.asarray(x * np.float32(factor))
    wide = np.multiply(x, np.float32(factor), dtype=np.float64)
    wide += term
    return np.asarray(wide, np.float32)


@dataclass(frozen=True)
class Quantise(Operator):
    """From x [...,C] and factors [C] to the levels nearest to `x * factors + zero_point`."""

    levels: str = "int8"
    zero_point: int = 0

    family = "quantised"

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.levels in LEVELS, f"levels in {', '.join(LEVELS)}")
        is_typed = list(dtypes[1:]) == [FLOAT32] and dtypes[0].name in ALL_FLOATS
        self.require(is_typed, "floats, and float32 factors")
        return [LEVELS[self.levels]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, *factors = shapes
        self.require(x and may_equal(x[-1] // 16 * 16, x[-1]), "channels in multiples of 16")
        is_suited = all(len(each) == 1 and may_equal(each[0], x[-1]) for each in factors)
        self.require(is_suited, "a factor for each channel")
        return [x]

    def reference(self, *inputs: Array) -> list[Array]:
        steps = fused_multiply_add(as_floats(inputs[0]), inputs[1], self.zero_point)
        return [quantised(steps, self.levels)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self._program(inputs[0].dtype, 0, 0)

    def _program(self, dtype: DType, height: int, width: int) -> Program:
        given, levels = LEVELS["uint8"] if dtype.itemsize == 1 else dtype, self.levels
        return Program.of(
            "quantised/rounding.cu", X=given, LEVELS=number_of_levels(levels), R=height, S=width
        )

    def _axes(self, x: Sequence[int], out: Sequence[int]) -> list[object]:
        return [struct(*[1] * 6)] * 2

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        x, factors, (out,) = inputs[0], inputs[-1], outputs
        sizes = out.size // 16, out.shape[-1] // 16, float(self.zero_point)
        axes = self._axes(x.shape, out.shape)
        gpu("quantise", blocks(sizes[0]), 256, x, factors, out, *sizes, *axes, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        x, factors = random.standard_normal((3, 37, 48)), random.uniform(0, 200, 48).astype("f")
        yield cls(), [x.astype(np.float16), factors]
        yield cls("int8", -9), [x.astype(np.float16), factors]
        yield cls("uint8", 99), [x.astype(np.float32), factors]
        yield cls("float8_e4m3fn"), [(x**5).astype(np.float16), factors]


@dataclass(frozen=True)
class QuantisedPool(Quantise, Windowed):
    """A MaxPool over [N,H,W,C] that gives levels. It takes levels, or floats and factors."""

    window: tuple[int, ...] = (2, 2)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(self.window) == 2, "a window of two")
        if [dtype.name for dtype in dtypes] == [self.levels] and self.levels in LEVELS:
            self.require(not self.zero_point, "no zero point with levels")
            return list(dtypes)
        return super().output_types(dtypes)

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == 4, "an input of rank 4")
        ((batch, *image, channels),) = super().output_shapes(shapes, values)
        return [(batch, *self.slid(image, self.window), channels)]

    def reference(self, *inputs: Array) -> list[Array]:
        taps = self.taps(as_floats(inputs[0]), self.window, -np.inf)
        factors = inputs[1] if inputs[1:] else np.ones(1, np.float32)
        return super().reference(functools.reduce(np.maximum, taps), factors)

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self._program(inputs[0].dtype, *self.window)

    def _axes(self, x: Sequence[int], out: Sequence[int]) -> list[object]:
        return self.axes(x[1:3], self.window, out[1:3])

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        x, factors = random.standard_normal((2, 19, 11, 32)), random.uniform(0, 99, 32).astype("f")
        yield cls((2, 1), (1, 0, 1, 1), window=(3, 2)), [x.astype(np.float16), factors]
        for levels in ("int8", "float8_e4m3fn"):
            yield cls((2, 2), levels=levels), [quantised(x**5, levels)]
