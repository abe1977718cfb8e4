from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import INT64, Dims, DType, Operator, Tensor, Tensors
from trtbuild.plugins.traced import isqrt
from trtbuild.shapes.feeds import Array

TYPES = ("float32", "float16", "bfloat16", "int32")
_LONG = 16384
"""From this length, a few rows are split among several blocks first."""


@dataclass(frozen=True)
class TopK(Operator):
    """ONNX's TopK: (x, k) to (values, indices), sorted, with ties going to the lower index."""

    axis: int = -1
    largest: bool = True

    family = "topk"
    output_count = 2
    shape_input_count = 1

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and dtypes[0].name in TYPES, f"one of {', '.join(TYPES)}")
        return [dtypes[0], INT64]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        shape, k = list(shapes[0]), values[0][0]
        self.require(-len(shape) <= self.axis < len(shape), "an axis that its input has")
        if isinstance(k, int) and isinstance(length := shape[self.axis], int):
            self.require(0 <= k <= length, f"K to be from 0 to {length}, and it is {k}")
        shape[self.axis] = k
        return [shape, shape]

    def reference(self, *inputs: Array) -> list[Array]:
        x, k = inputs
        upcast = x.astype(np.float64)
        keys = (-upcast, ~np.isnan(upcast)) if self.largest else (upcast,)
        order = np.lexsort(keys, self.axis).take(np.arange(k.item()), self.axis)
        return [np.take_along_axis(x, order, self.axis), order.astype(INT64)]

    def _threads(self, x: Tensor) -> int:
        return 1024 if x.shape[self.axis] > 2048 else 256

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("topk/topk.cu", T=inputs[0].dtype, THREADS=self._threads(inputs[0]))

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [8 * isqrt(inputs[0].size * outputs[0].size)]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x,), threads = inputs, self._threads(inputs[0])
        if not outputs[0].size:
            return
        axis = self.axis % len(x.shape)
        length, k, inner = x.shape[axis], outputs[0].shape[axis], math.prod(x.shape[axis + 1 :])
        rows, windows = x.size // length, -(-k // threads)
        # With the square root, both passes read as many keys.
        parts = min(isqrt(length // k), length // 4096, 2 * gpu.processors // (rows * windows))
        parts = parts if length >= _LONG and parts > 2 else 1
        sizes = length, inner, k, parts, self.largest
        if parts > 1:
            gpu("shortlist", (rows * parts, windows), threads, x, *scratch, *sizes)
        gpu("select", (rows, windows), threads, x, *scratch, *outputs, *sizes)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for dtype, shape, axis, k, largest in (
            ("float32", (2, 40001), -1, 1100, True),
            ("float32", (5001,), 0, 5001, False),
            ("float16", (3, 989, 5), 1, 300, True),
            ("bfloat16", (7, 19), 1, 3, True),
            ("int32", (111, 2), 0, 50, False),
        ):
            x = (random.standard_normal(shape) * 10).astype(dtype)
            yield cls(axis, largest), [x, np.array([k], INT64)]
