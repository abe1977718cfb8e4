from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import C_TYPES, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.resize.coordinates import COORDINATES, CROP, ROUNDINGS, coordinates, nearest
from trtbuild.plugins.spec import (
    ALL_FLOATS,
    FLOAT32,
    Dims,
    DType,
    Operator,
    Tensors,
    blocks,
    may_match,
)
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape

MODES = ("nearest", "linear", "cubic")
_ROWS = 4
_ONE = 1 << 22
"""In the fixed point with which ONNX Runtime, like Pillow, weighs bytes."""


@dataclass(frozen=True)
class Resize(Operator):
    """ONNX's Resize, one axis at a time, of (x, roi if it crops, optional scales, sizes).

    All are for `axes` alone. Scales move the coordinates, and do not decide the shape.
    """

    axes: tuple[int, ...] = (2, 3)
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    antialias: bool = False
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0

    family = "resize"
    shape_input_count = 1

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == CROP

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_known = self.mode in MODES and self.nearest_mode in ROUNDINGS
        self.require(
            is_known and self.coordinate_transformation_mode in COORDINATES, "ONNX's modes"
        )
        types = [*C_TYPES] if self.mode == "nearest" else [*ALL_FLOATS, *["uint8"] * self.antialias]
        self.require(dtypes[0].name in types, f"one of {', '.join(types)} in this mode")
        is_typed = len(dtypes) - self.crops in (1, 2) and {*dtypes[1:]} <= {FLOAT32}
        self.require(is_typed, "a float32 roi if it crops, and perhaps float32 scales")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        shape, count = list(shapes[0]), len(self.axes)
        is_each_once = count and len({*self.axes}.intersection(range(len(shape)))) == count
        self.require(is_each_once, "distinct axes, counted from the first")
        expected = [(2 * count,)] * self.crops + [(count,)]
        agree = len(values[0]) == count and all(map(may_match, shapes[1:], expected))
        self.require(agree, "a size and a scale for each axis, and two ends in the roi")
        for axis, size in zip(self.axes, values[0], strict=True):
            is_bad = isinstance(size, int) and (size < 0 or (size and shape[axis] == 0))
            self.require(not is_bad, "sizes that are not negative, and are 0 for an empty axis")
            shape[axis] = size
        return [shape]

    def _passes(self, given: Shape, made: Shape) -> Iterator[tuple[int, Shape]]:
        """Yield each axis in turn, with the shape after it.

        Bytes are rounded after each, so antialiasing goes in ONNX Runtime's order. Otherwise the
        batch and channels, which seldom change, go before the image has grown.
        """
        shape, image = list(given), 0 if self.antialias else len(given) - 2
        for axis in sorted(self.axes, key=lambda axis: (axis >= image, -axis)):
            shape[axis] = made[axis]
            yield axis, tuple(shape)

    def _due(self, given: Shape, made: Shape, is_scaled: bool) -> list[tuple[int, Shape]]:
        """Return the passes that may change anything, as ONNX Runtime sees it."""
        if given == made:
            return []
        may_move = is_scaled and not self.antialias
        passes = self._passes(given, made)
        return [(axis, shape) for axis, shape in passes if may_move or given[axis] != made[axis]]

    def reference(self, *inputs: Array) -> list[Array]:
        x, *settings, sizes = inputs
        roi = settings.pop(0) if self.crops else np.zeros(2 * len(sizes))
        (made,) = self.output_shapes([x.shape], [sizes.tolist()])
        y, shape = x.astype(self._between(x.dtype)), tuple(map(int, made))  # type: ignore[arg-type]
        if 0 in shape:
            return [np.zeros(shape, x.dtype)]
        for axis, _ in self._due(x.shape, shape, bool(settings)):
            index, given = self.axes.index(axis), x.shape[axis]
            scale = settings[0][index] if settings else np.float32(shape[axis]) / given
            kind, ends = self.coordinate_transformation_mode, roi[index :: len(sizes)]
            places = coordinates(kind, given, shape[axis], scale, ends)
            y = np.moveaxis(self._along(np.moveaxis(y, axis, -1), places, scale), -1, axis)
        return [np.ascontiguousarray(y, x.dtype)]

    def _along(self, x: Array, places: Array, scale: np.float32) -> Array:
        """Return x sampled at those places of its last axis."""
        if self.mode == "nearest":
            y = x.take(nearest(self.nearest_mode, places, scale), -1, mode="clip")
        else:
            taps, weights = self._weights(x.shape[-1], places, scale)
            is_fixed = x.dtype == np.uint8
            weights = np.floor(weights * float(_ONE) + 0.5).astype(int) if is_fixed else weights
            y = np.zeros((*x.shape[:-1], len(places)), weights.dtype)
            for tap, weight in zip(taps, weights, strict=True):
                y += np.where(weight != 0, x.take(tap, -1, mode="clip") * weight, 0)
            y = ((y + _ONE // 2) // _ONE).clip(0, 255).astype(x.dtype) if is_fixed else y
        if self.crops:
            y[..., ~((places >= 0) & (places <= x.shape[-1] - 1))] = self.extrapolation_value
        return y

    def _weights(self, given: int, places: Array, scale: np.float32) -> tuple[Array, Array]:
        """Return pixels and their weights, [taps, places]. An edge takes in the taps beyond it."""
        stretch = max(1 / scale, np.float32(1)) if self.antialias else np.float32(1)
        reach, a = stretch * MODES.index(self.mode), np.float32(self.cubic_coeff_a)
        places = places.clip(-1, 2 * given)
        first = np.floor(places - reach).astype(int) + 1
        taps = first + np.arange(2 * math.ceil(reach) + 1)[:, None]
        d = np.abs((taps.astype(np.float32) - (places + 0.5) + 0.5) * (1 / stretch))
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
            weights = np.where(d < 1, near, far * (d < 2))
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < given)
        total, pixels = weights.sum(0), taps.clip(0, given - 1)
        for tap in range(1, len(taps)):
            is_same = pixels[tap] == pixels[tap - 1]
            weights[tap] += weights[tap - 1] * is_same
            weights[tap - 1] *= ~is_same
        return pixels, weights * (1 / np.where(total == 0, 1, total))

    def _between(self, dtype: DType) -> DType:
        return FLOAT32 if self.mode != "nearest" and dtype.name in ALL_FLOATS else dtype

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of(
            "resize/resize.cu",
            "-fmad=false",
            T=inputs[0].dtype,
            Between=self._between(inputs[0].dtype),
            ROWS=_ROWS,
            MODE=MODES.index(self.mode),
            COORDINATES=COORDINATES.index(self.coordinate_transformation_mode),
            ROUNDING=ROUNDINGS.index(self.nearest_mode),
            ANTIALIAS=self.antialias,
            EXCLUDE=self.exclude_outside,
        )

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        *passes, _ = self._passes(inputs[0].shape, outputs[0].shape)
        return [math.prod(shape) * self._between(inputs[0].dtype).itemsize for _, shape in passes]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, *settings), (y,) = inputs, outputs
        roi = settings.pop(0) if self.crops else None
        if not y.size:
            return
        self.require(x.size, "an input that is not empty, unless its result is")
        order = [axis for axis, _ in self._passes(x.shape, y.shape)]
        due = self._due(x.shape, y.shape, bool(settings))
        if not due:
            gpu("copy", blocks(y.size), 256, x, y, y.size)
        source: Any = x
        for number, (axis, shape) in enumerate(due):
            is_last = number == len(due) - 1
            target = y if is_last else scratch[order.index(axis)]
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            threads = -(-outer // _ROWS) * shape[axis] * inner
            given = next(iter(settings), None), roi, self.axes.index(axis), len(self.axes)
            sizes = threads, outer, x.shape[axis], shape[axis], inner
            numbers = map(float, (self.cubic_coeff_a, self.extrapolation_value))
            problem = struct(*given, *sizes, *numbers)
            kernel = (("first", "only"), ("middle", "last"))[number > 0][is_last]
            gpu(kernel, blocks(threads), 256, source, target, problem)
            source = target

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        roi, scales = [0.1, -0.2, 0.7, 1.1], [1, 1.1, 2.6, 0.4]
        for operator, dtype, given, sizes in (
            (cls(mode="linear", antialias=True), "float32", [], [7, 30]),
            (
                cls((0, 1, 2, 3), "cubic", "half_pixel_symmetric"),
                "float16",
                [scales],
                [2, 3, 49, 44],
            ),
            (cls((3, 2), "cubic", antialias=True, exclude_outside=True), "uint8", [], [40, 33]),
            (cls((2, 3), "nearest", CROP, extrapolation_value=5.0), "int32", [roi], [31, 50]),
            (cls((1, 2), "linear", "align_corners", True), "bfloat16", [], [3, 1]),
            (cls(mode="linear", antialias=True), "float32", [], [19, 111]),
            (cls(mode="linear", antialias=True), "float32", [], [0, 5]),
        ):
            x = random.random((2, 3, 19, 111)) * (2 if dtype in ALL_FLOATS else 256)
            settings = [np.array(numbers, np.float32) for numbers in given]
            yield operator, [x.astype(dtype), *settings, np.array(sizes)]
