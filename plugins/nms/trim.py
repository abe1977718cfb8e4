from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import INT32, Dims, DType, Operator, Tensors
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class Trim(Operator):
    """The first `count` rows of x, and that count. At a model's outputs the session trims."""

    family = "nms"
    output_count = 2

    @property
    def counted(self) -> Mapping[int, int]:
        return {0: 1}

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(list(dtypes[1:]) == [INT32], "a tensor and an int32 count")
        return [dtypes[0], INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(shapes[0] and not shapes[1], "a tensor with rows, and a scalar")
        return [shapes[0], ()]

    def reference(self, *inputs: Array) -> list[Array]:
        rows = inputs[0][: max(inputs[1].item(), 0)]
        return [rows, np.array(len(rows), INT32)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("nms/trim.cu")

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        rows, size = inputs[0].shape[0], inputs[0].nbytes
        blocks = min(size // 4096 + 1, 8 * gpu.processors)
        gpu("trim", blocks, 256, *inputs, *outputs, rows, size // max(rows, 1))

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for count in (0, 111):
            yield cls(), [random.random((989, 19), np.float32), np.array(count, INT32)]
