from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import C_TYPES, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.sliding import Sliding
from trtbuild.plugins.spec import ALL_FLOATS, INT64, Dims, DType, Tensors, blocks, may_match
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product


@dataclass(frozen=True)
class Col2Im(Sliding):
    """ONNX's Col2Im, of (x, block_shape, image_shape, block_shape).

    The block's shape comes twice: for the kernel on the device, and for the shape on the host.
    """

    family = "scatter"
    shape_input_count = 2

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = list(dtypes[1:]) == [INT64] and dtypes[0].name in C_TYPES
        self.require(is_typed, f"one of {', '.join(C_TYPES)}, and int64 sizes")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        (x, _), (image, window) = shapes, values
        self.require(len(x) == 3 and len(image) == len(window), "x [N,C·B,L], and sizes of a rank")
        positions, area = self.positions(image, window), product(window)
        known = [size for size in (*window, *positions) if isinstance(size, int)]
        self.require(min(known, default=1) > 0, "a block that fits in the padded image")
        self.require(min(self.pads, default=0) >= 0, "pads that are not negative")
        channels = x[1] // area
        is_whole = may_match(x[1:], (channels * area, product(positions)))
        self.require(is_whole, "a column of whole blocks for each of the block's positions")
        return [(x[0], channels, *image)]

    def reference(self, *inputs: Array) -> list[Array]:
        x, (_, image, window) = inputs[0], (given.tolist() for given in inputs[1:])
        axes, positions, area = self.axes(image), self.positions(image, window), math.prod(window)
        planes = len(x), x.shape[1] // area
        wide = x.astype(np.float32 if x.dtype.name in ALL_FLOATS else x.dtype)
        wide = wide.reshape(*planes, area, *positions)
        padded = np.zeros((*planes, *(size + a + b for size, *_, a, b in axes)), wide.dtype)
        for number, tap in enumerate(self.taps(image, window, positions)):
            padded[tap] += wide[:, :, number]
        inside: Any = ..., *(slice(before, before + size) for size, *_, before, _ in axes)
        return [padded[inside].astype(x.dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("scatter/col2im.cu", T=inputs[0].dtype, RANK=len(outputs[0].shape) - 2)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (y,), columns = outputs, inputs[0].shape[2]
        gpu("col2im", blocks(y.size), 256, *inputs, y, y.size, columns, self.layout(y.shape[2:]))

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, dtype, batch, image, window in (
            (cls((2, 1), (1, 2), (1, 0, 2, 3)), "float32", 2, [19, 11], [3, 4]),
            (cls((3,)), "float16", 3, [111], [5]),
            (cls((1, 2, 3), (2, 2, 1)), "bfloat16", 1, [5, 7, 9], [2, 3, 2]),
            (cls(), "float32", 0, [5, 5], [2, 2]),
        ):
            shape = batch, 3 * math.prod(window), product(operator.positions(image, window))
            x = random.standard_normal(shape).astype(dtype)  # type: ignore[arg-type]
            yield operator, [x, *map(np.array, (window, image, window))]
