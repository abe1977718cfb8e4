from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class Bilinear(Operator):
    """ONNX's linear, half-pixel Resize, of x [N,C,H,W] to `sizes`.

    It rounds its coordinates as ONNX Runtime does. TensorRT's are a last bit away, which on a large
    image moves a detector's masks by more than all its other rounding.
    """

    family = "fpn"
    shape_input_count = 1

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require([dtype.name for dtype in dtypes] == ["float32"], "one float32 input")
        return list(dtypes)

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        is_image = len(shapes[0]) == len(values[0]) == 4
        self.require(
            is_image and all(map(may_equal, shapes[0][:2], values[0])), "only H and W to change"
        )
        self.require(0 not in shapes[0][2:], "an image that is not empty")
        return [(*shapes[0][:2], *values[0][2:])]

    def reference(self, *inputs: Array) -> list[Array]:
        x, sizes = inputs
        for size in sizes[:1:-1].tolist():  # The last axis, twice, with a turn after each.
            given = x.shape[3]
            place = (np.arange(size, dtype="f") + 0.5) / (np.float32(size) / given) - 0.5
            part, low = np.modf(place.clip(0, given - 1))
            left, right = (x.take(low.astype(int) + step, 3, mode="clip") for step in (0, 1))
            x = (left * (1 - part) + right * part).swapaxes(2, 3)
        return [np.ascontiguousarray(x)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("fpn/bilinear.cu")

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x,), (y,) = inputs, outputs
        gpu("resize", -(-y.size // 256), 256, x, y, y.size, *x.shape[2:], *y.shape[2:])

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        yield (
            cls(),
            [random.standard_normal((2, 3, 19, 641), np.float32), np.array([2, 3, 7, 1066])],
        )
