from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.alarms import bad_data
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import (
    ALL_FLOATS,
    INT64,
    Dims,
    DType,
    Operator,
    Tensors,
    blocks,
    may_match,
)
from trtbuild.shapes.feeds import Array

_FAULT = "an index of a MaxUnpool is out of range"


@dataclass(frozen=True)
class MaxUnpool(Operator):
    """ONNX's MaxUnpool, of (x, indices, output_shape). The indices count through that shape."""

    family = "scatter"
    shape_input_count = 1

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = list(dtypes[1:]) == [INT64] and dtypes[0].name in ALL_FLOATS
        self.require(is_typed, f"one of {', '.join(ALL_FLOATS)}, and int64 indices")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(may_match(*shapes), "an index for each element")
        is_shape = all(size >= 0 for size in values[0] if isinstance(size, int))
        self.require(is_shape, "sizes that are not negative")
        return [values[0]]

    def reference(self, *inputs: Array) -> list[Array]:
        x, indices, shape = inputs
        y = np.zeros(shape, x.dtype)
        if ((indices < 0) | (indices >= y.size)).any():
            raise bad_data(_FAULT)
        y.reshape(-1)[indices.ravel()] = x.ravel()
        return [y]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("scatter/max_unpool.cu", T=inputs[0].dtype)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * outputs[0].size]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, indices), (y,), (owners,) = inputs, outputs, scratch
        self.require(x.size == indices.size, "an index for each element")
        gpu.zero(owners, 4 * y.size)
        gpu("claim", blocks(x.size), 256, indices, owners, x.size, y.size, gpu.alarm(_FAULT))
        gpu("fill", blocks(-(-y.size // 4)), 256, x, owners, y, y.size)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for dtype, batch in (("float32", 3), ("float16", 1), ("float32", 0)):
            x, shape = random.standard_normal((batch, 3, 19, 5)), np.array([batch, 3, 39, 11])
            yield cls(), [x.astype(dtype), random.integers(0, shape.prod(), x.shape), shape]
