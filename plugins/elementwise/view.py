"""A tensor under another shape. In a bundle it shares its input's buffer, and costs nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, blocks, may_equal
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product


@dataclass(frozen=True)
class View(Operator):
    family = "elementwise"
    shape_input_count = 1

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1, "a tensor and its new shape")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        is_shape = not any(isinstance(size, int) and size < 0 for size in values[0])
        is_whole = may_equal(product(shapes[0]), product(values[0]))
        self.require(is_shape and is_whole, f"a shape that holds {shapes[0]}, not {values[0]}")
        return [values[0]]

    def reference(self, *inputs: Array) -> list[Array]:
        return [inputs[0].reshape(inputs[1].tolist())]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("elementwise/view.cu")

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        size = inputs[0].nbytes
        gpu("view", blocks(-(-size // 16)), 256, *inputs, *outputs, size // 16, size % 16, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        yield cls(), [random.random((19, 111), np.float32), np.array([37, 19, 3])]
