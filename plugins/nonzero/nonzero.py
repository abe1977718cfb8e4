from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import C_TYPES, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import INT32, INT64, Dims, DType, Operator, Tensors
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product

_MOST_BLOCKS = 1024
_ROUND = 1024


@dataclass(frozen=True)
class NonZero(Operator):
    """x to (indices [K,rank], K), in order: the transpose of ONNX's NonZero."""

    family = "nonzero"
    output_count = 2

    @property
    def counted(self) -> Mapping[int, int]:
        return {0: 1}

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and dtypes[0].name in C_TYPES, f"one of {', '.join(C_TYPES)}")
        return [INT64, INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(shapes[0], "a tensor with an axis")
        return [(product(shapes[0]), len(shapes[0])), ()]

    def reference(self, *inputs: Array) -> list[Array]:
        rows = np.ascontiguousarray(np.argwhere(inputs[0] != 0), INT64)
        return [rows, np.array(len(rows), INT32)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("nonzero/nonzero.cu", T=inputs[0].dtype, RANK=len(inputs[0].shape))

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * _MOST_BLOCKS]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x,) = inputs
        share = (x.size // (_ROUND * _MOST_BLOCKS) + 1) * _ROUND
        grid = x.size // share + 1
        gpu("count", grid, 256, x, *scratch, x.size, share)
        gpu("place", grid, 256, x, *scratch, *outputs, x.size, share, struct(*x.shape))

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for dtype, shape, share in (
            ("bool", (1100003,), 0.01),
            ("float32", (3, 19, 111), 0.5),
            ("float16", (2, 1024), 1),
            ("int64", (989,), 0),
            ("bool", (0,), 1),
        ):
            yield cls(), [(-1.0 * (random.random(shape) < share)).astype(dtype)]
