from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.sliding import Sliding
from trtbuild.plugins.spec import ALL_FLOATS, Dims, DType, Tensors, blocks, may_equal, may_match
from trtbuild.shapes.feeds import Array

_CHANNELS = 8


@dataclass(frozen=True)
class DeformColumns(Sliding):
    """What ONNX's DeformConv multiplies: (x, offset, optional mask) to [N,G,C/G·R·S,P·Q]."""

    kernel_shape: tuple[int, ...] = (3, 3)
    group: int = 1
    offset_group: int = 1

    family = "deform"

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return range(0, inputs, 2)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = len(dtypes) in (2, 3) and all(dtype.name in ALL_FLOATS for dtype in dtypes)
        self.require(is_typed, f"x, offsets and perhaps a mask, in {', '.join(ALL_FLOATS)}")
        self.require(len({*dtypes[::2]}) == 1, "a mask of x's type")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, offsets, *mask = shapes
        self.require(len(x) == 4 and len(self.kernel_shape) == 2, "images with two axes")
        for groups in (self.group, self.offset_group):
            divides = groups > 0 and may_equal(x[1], x[1] // groups * groups)
            self.require(divides, "groups that divide its channels")
        taps, positions = math.prod(self.kernel_shape), self.positions(x[2:], self.kernel_shape)
        for shape, each in zip((offsets, *mask), (2, 1), strict=False):
            expected = x[0], each * taps * self.offset_group, *positions
            self.require(may_match(shape, expected), "two offsets and one mask for each tap")
        return [(x[0], self.group, x[1] // self.group * taps, offsets[2] * offsets[3])]

    def reference(self, *inputs: Array) -> list[Array]:
        x, offsets, *mask = (given.astype(np.float32) for given in inputs)
        (batch, channels, *image), size = x.shape, offsets.shape[2:]
        groups, taps, pixels = self.offset_group, math.prod(self.kernel_shape), math.prod(size)
        planes = x.reshape(batch, groups, channels // groups, math.prod(image))
        offsets = offsets.reshape(batch, groups, 1, taps, 2, pixels)
        sides = []  # For each axis, its two neighbours with their weights.
        for axis, (length, stride, dilation, before, _) in enumerate(self.axes(image)):
            tap, position = (np.indices(n)[axis].ravel() for n in (self.kernel_shape, size))
            start = tap[:, None] * dilation + position * stride - before
            place = start.astype(np.float32) + offsets[..., axis, :]
            place = np.where((place > -1) & (place < length), place, -2)
            low = np.floor(place)
            pairs = (low, 1 - (place - low)), (low + 1, place - low)
            sides.append([(at.astype(int), (at >= 0) & (at < length), part) for at, part in pairs])
        columns = np.zeros((*planes.shape[:3], taps, pixels), np.float32)
        for (row, is_row, a), (column, is_column, b) in itertools.product(*sides):
            is_inside = is_row & is_column
            at = ((row * image[1] + column) * is_inside).reshape(batch, groups, 1, taps * pixels)
            found = np.take_along_axis(planes, at, 3).reshape(columns.shape)
            columns += np.where(is_inside, found * (a * b), 0)
        for scale in mask:
            columns *= scale.reshape(batch, groups, 1, taps, pixels)
        shape = batch, self.group, channels // self.group * taps, pixels
        return [columns.reshape(shape).astype(inputs[0].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        x, offsets = inputs[:2]
        return Program.of("deform/columns.cu", T=x.dtype, OFFSET=offsets.dtype, CHANNELS=_CHANNELS)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, offsets, mask), (y,) = (*inputs, None)[:3], outputs
        assert x and offsets
        taps, pixels = math.prod(self.kernel_shape), y.shape[3]
        channels = x.shape[1] // self.offset_group
        chunks = -(-channels // _CHANNELS)
        threads = x.shape[0] * self.offset_group * chunks * taps * pixels
        sizes = self.kernel_shape[1], taps, offsets.shape[3], pixels, channels, chunks
        problem = struct(self.layout(x.shape[2:]), *sizes)
        gpu("columns", blocks(threads), 256, x, offsets, mask, y, threads, problem)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, dtypes, shape in (
            (cls((2, 1), (1, 2), (1, 0, 2, 1), (3, 2), 3, 2), ["float32"] * 3, (2, 18, 19, 11)),
            (cls(), ["float16", "float32", "float16"], (1, 5, 7, 33)),
            (cls(kernel_shape=(1, 1)), ["bfloat16"] * 2, (3, 8, 5, 5)),
            (cls(), ["float32"] * 2, (0, 4, 5, 5)),
        ):
            taps = math.prod(operator.kernel_shape) * operator.offset_group
            size = operator.positions(shape[2:], operator.kernel_shape)
            shapes = [shape, *((shape[0], n * taps, *size) for n in (2, 1))]
            pairs = zip(shapes, dtypes, strict=False)
            yield operator, [random.normal(0, 2, n).astype(t) for n, t in pairs]  # type: ignore[arg-type]
