from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.alarms import bad_data
from trtbuild.plugins.arguments import array
from trtbuild.plugins.compiler import C_TYPES, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import (
    ALL_FLOATS,
    INT32,
    INT64,
    MAX_RANK,
    Dims,
    DType,
    Operator,
    Tensors,
    blocks,
    may_match,
    strides_of,
)
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape

REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class _Scatter(Operator):
    """(data, indices, updates) to a copy of the data. FP16 and BF16 are reduced in FP32."""

    reduction: str = "add"

    family = "scatter"

    @abc.abstractmethod
    def _places(self, indices: Array) -> Sequence[Array]:
        """Return the updates' indices along each of the data's first axes."""

    @abc.abstractmethod
    def _kernel(self, data: Shape, indices: Shape) -> tuple[str, Sequence[Any]]:
        """Return the kernel, and its last arguments."""

    @property
    def _fault(self) -> str:
        return f"an index of a {type(self).__name__} is out of range"

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return 0, 2

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.reduction in REDUCTIONS, f"a reduction in {', '.join(REDUCTIONS)}")
        is_typed = len(dtypes) == 3 and dtypes[0] == dtypes[2] and dtypes[1] in (INT32, INT64)
        self.require(is_typed, "data, int32 or int64 indices, and updates of the data's type")
        self.require(dtypes[0].name in C_TYPES, f"one of {', '.join(C_TYPES)}")
        return [dtypes[0]]

    def reference(self, *inputs: Array) -> list[Array]:
        data, indices, updates = inputs
        places = self._places(indices)
        if not updates.size:
            return [data.copy()]
        if any(((at < -n) | (at >= n)).any() for at, n in zip(places, data.shape, strict=False)):
            raise bad_data(self._fault)
        result = data.astype(np.float32 if data.dtype.name in ALL_FLOATS else data.dtype)
        REDUCTIONS[self.reduction].at(result, tuple(places), updates.astype(result.dtype))
        return [result.astype(data.dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        number, (data, indices, _) = list(REDUCTIONS).index(self.reduction), inputs
        return Program.of("scatter/scatter.cu", T=data.dtype, INDEX=indices.dtype, REDUCTION=number)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * inputs[0].size] if inputs[0].dtype.itemsize < 4 else []

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (data, indices, updates), (y,) = inputs, outputs
        wide, grid = scratch[0] if scratch else y, blocks(-(-y.size // 4))
        kernel, sizes = self._kernel(data.shape, indices.shape)
        shared = updates.size, gpu.alarm(self._fault), array(strides_of(data.shape), MAX_RANK, 0)
        gpu("begin", grid, 256, data, wide, y.size)
        gpu(kernel, blocks(updates.size), 256, indices, updates, wide, *shared, *sizes)
        if scratch:
            gpu("finish", grid, 256, wide, y, y.size)


def _numbers(random: np.random.Generator, shape: Shape, dtype: str) -> Array:
    if dtype in ALL_FLOATS:
        return random.standard_normal(shape).astype(dtype)
    return random.integers(-3, 4, shape).astype(dtype)


@dataclass(frozen=True)
class ScatterElements(_Scatter):
    """ONNX's ScatterElements with a reduction."""

    axis: int = 0

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        data, indices, updates = shapes
        self.require(-len(data) <= self.axis < len(data) <= MAX_RANK, "one of at most 8 axes")
        is_alike = len(indices) == len(data) and may_match(indices, updates)
        self.require(is_alike, "indices and updates of one shape, and of the data's rank")
        self._require_inside(data, indices)
        return [data]

    def _require_inside(self, data: Dims, indices: Dims) -> None:
        for axis, (room, size) in enumerate(zip(data, indices, strict=True)):
            if axis != self.axis % len(data) and isinstance(room, int) and isinstance(size, int):
                self.require(size <= room, "indices no larger than the data on the other axes")

    def _places(self, indices: Array) -> Sequence[Array]:
        places: list[Array] = [*np.indices(indices.shape, sparse=True)]
        places[self.axis] = indices
        return places

    def _kernel(self, data: Shape, indices: Shape) -> tuple[str, Sequence[Any]]:
        axis = self.axis % len(data)
        return "elements", (array(indices, MAX_RANK, 0), len(data), axis, data[axis])

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for reduction, dtype, index, axis, shape, given in (
            ("add", "float32", INT64, 0, (19, 111), (989, 111)),
            ("max", "float16", INT32, -1, (5, 7, 19), (4, 6, 31)),
            ("mul", "int64", INT64, 1, (3, 111, 5), (3, 211, 2)),
            ("min", "int8", INT64, 0, (989,), (1001,)),
            ("add", "float32", INT64, 0, (19, 3), (0, 3)),
        ):
            indices = random.integers(-shape[axis], shape[axis], given).astype(index)
            data, updates = (_numbers(random, each, dtype) for each in (shape, given))
            yield cls(reduction, axis), [data, indices, updates]


@dataclass(frozen=True)
class ScatterND(_Scatter):
    """ONNX's ScatterND with a reduction."""

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        data, indices, updates = shapes
        self.require(indices and 0 < len(data) <= MAX_RANK, "indices, and from 1 to 8 axes")
        depth = len(data) + len(indices) - 1 - len(updates)
        expected = (*indices[:-1], *data[depth:], depth)
        is_alike = 0 < depth <= len(data) and may_match((*updates, indices[-1]), expected)
        self.require(is_alike, "a slice of the data in the updates for each row of indices")
        return [data]

    def _places(self, indices: Array) -> Sequence[Array]:
        return [*np.moveaxis(indices, -1, 0)]

    def _kernel(self, data: Shape, indices: Shape) -> tuple[str, Sequence[Any]]:
        depth = int(indices[-1])
        return "slices", (array(data, MAX_RANK, 0), depth, math.prod(data[depth:]))

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for reduction, dtype, shape, rows, depth in (
            ("add", "bfloat16", (19, 111), (989,), 1),
            ("mul", "float32", (5, 7, 3), (4, 11), 2),
            ("add", "int64", (5, 7), (111,), 2),
            ("add", "bool", (989,), (111,), 1),
            ("max", "int32", (7, 19), (), 1),
        ):
            sizes = np.array(shape[:depth])
            indices = random.integers(-sizes, sizes, (*rows, depth))
            data, updates = (_numbers(random, n, dtype) for n in (shape, rows + shape[depth:]))
            yield cls(reduction), [data, indices, updates]
