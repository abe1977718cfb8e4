from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.sliding import Sliding
from trtbuild.plugins.spec import ALL_FLOATS, INT64, Dims, DType, Tensors, blocks
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import minimum
from trtbuild.shapes.symbolic import Size

TYPES = (*ALL_FLOATS, "int8", "uint8")


@dataclass(frozen=True)
class MaxPool(Sliding):
    """ONNX's MaxPool with its indices. Ties go to the first, and NaN loses."""

    kernel_shape: tuple[int, ...] = (2, 2)
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    storage_order: bool = False

    family = "scatter"
    output_count = 2

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and dtypes[0].name in TYPES, f"one of {', '.join(TYPES)}")
        return [dtypes[0], INT64]

    def axes(self, image: Dims) -> list[tuple[Any, ...]]:
        self.require(len(image) == len(self.kernel_shape), "a kernel size for each axis")
        axes = super().axes(image)
        if not self.auto_pad.startswith("SAME"):
            return axes
        for axis, (size, stride, dilation, *_) in enumerate(axes):
            total = dilation * (self.kernel_shape[axis] - 1) - (size - 1) % stride
            before = (total + (self.auto_pad == "SAME_LOWER")) // 2
            axes[axis] = size, stride, dilation, before, total - before
        return axes

    def positions(self, image: Dims, window: Dims) -> list[Size]:
        if self.auto_pad.startswith("SAME"):
            return [(size - 1) // stride + 1 for size, stride, *_ in super().axes(image)]
        if not self.ceil_mode:
            return super().positions(image, window)
        axes = super().axes(image)
        rounded_up = super().positions([size + stride - 1 for size, stride, *_ in axes], window)
        return [  # A window that would start in the padding is left out.
            minimum(count, (size + before - 1) // stride + 1)
            for count, (size, stride, _, before, _) in zip(rounded_up, axes, strict=True)
        ]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        (x,) = shapes
        self.require(len(x) == len(self.kernel_shape) + 2, "a kernel size for each axis")
        positions = self.positions(x[2:], self.kernel_shape)
        fits = all(count >= 0 for count in positions if isinstance(count, int))
        self.require(fits, "a kernel that fits in the padded image")
        return [(*x[:2], *positions)] * 2

    def reference(self, *inputs: Array) -> list[Array]:
        (x,), image = inputs, inputs[0].shape[2:]
        positions: list[Any] = self.positions(image, self.kernel_shape)
        area, shape = math.prod(image), (*x.shape[:2], *positions)
        numbers = np.arange(area).reshape(image, order="F" if self.storage_order else "C")
        numbers = numbers + area * np.arange(math.prod(shape[:2])).reshape(
            *shape[:2], *[1] * len(image)
        )
        axes = self.axes(image)
        pads = [(0, 0)] * 2 + [(max(a, 0), max(b, 0) + step) for _, step, _, a, b in axes]
        crop: Any = ..., *(slice(max(-before, 0), None) for *_, before, _ in axes)
        values = np.pad(x.astype(np.float32), pads)[crop]
        numbers = np.pad(numbers, pads, constant_values=-1)[crop]
        best, indices = np.zeros(shape, np.float32), np.full(shape, -1)
        for tap in self.taps(image, self.kernel_shape, positions):
            value, number = values[tap], numbers[tap]
            is_better = (indices < 0) | (value > best) | (np.isnan(best) & ~np.isnan(value))
            is_better &= number >= 0
            best, indices = np.where(is_better, value, best), np.where(is_better, number, indices)
        return [best.astype(x.dtype), indices]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of(
            "scatter/max_pool.cu",
            T=inputs[0].dtype,
            RANK=len(self.kernel_shape),
            COLUMN_MAJOR=self.storage_order,
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        image, y = inputs[0].shape[2:], outputs[0]
        sizes = self.layout(image), struct(*self.kernel_shape), struct(*y.shape[2:])
        gpu("pool", blocks(y.size), 256, *inputs, *outputs, y.size, math.prod(image), *sizes)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, dtype, shape in (
            (cls((2, 3), (1, 2), (1, 0, 1, 1), (3, 2), ceil_mode=True), "float32", (2, 3, 19, 11)),
            (cls((2,), kernel_shape=(3,), auto_pad="SAME_LOWER"), "float16", (3, 2, 110)),
            (cls(kernel_shape=(2, 3, 2), storage_order=True), "int8", (1, 2, 5, 7, 4)),
            (cls(), "float32", (0, 2, 5, 5)),
        ):
            yield operator, [(random.standard_normal(shape) * 9).astype(dtype)]
