from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.conv.window import HALF, HALVES, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.resize.resize import Resize
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, may_match
from trtbuild.shapes.feeds import Array

MODES = ("nearest", "linear")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Interpolate(Operator):
    """ONNX's Resize of an image, from x [N,H,W,C], an optional residual to add, and (P, Q)."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    scales: tuple[float, ...] = ()
    """They move the coordinates, and do not decide the shape."""

    family = "conv"
    shape_input_count = 1

    @property
    def _resize(self) -> Resize:
        place = self.coordinate_transformation_mode
        return Resize((1, 2), self.mode, place, nearest_mode=self.nearest_mode)

    @property
    def is_known(self) -> bool:
        return (
            self.mode in MODES
            and self.coordinate_transformation_mode in COORDINATES
            and self.nearest_mode in ROUNDINGS
        )

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = len(dtypes) in (1, 2) and len(set(dtypes)) == 1 and dtypes[0].name in HALVES
        self.require(is_typed, "an image and perhaps a residual, in float16 or bfloat16")
        self.require(self.is_known, f"modes in {MODES}, {COORDINATES} and {ROUNDINGS}")
        is_scaled = len(self.scales) == 2 and min(self.scales) > 0
        self.require(is_scaled or not self.scales, "two scales above 0, or none")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == 4, "an input of rank 4")
        (out,) = self._resize.output_shapes(shapes[:1], values)
        self.require(all(may_match(r, out) for r in shapes[1:]), "a residual like its result")
        return [out]

    def reference(self, *inputs: Array) -> list[Array]:
        x, *residual, sizes = inputs
        scales = [np.array(self.scales, np.float32)] if self.scales else []
        (y,) = self._resize.reference(x.astype(np.float32), *scales, sizes)
        return [sum((r.astype(np.float32) for r in residual), y).astype(x.dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of(
            "conv/interpolate.cu",
            "-fmad=false",
            T=inputs[0].dtype,
            WIDTH=1 if inputs[0].shape[3] % 8 else 8,
            IS_LINEAR=self.mode == "linear",
            COORDINATES=COORDINATES.index(self.coordinate_transformation_mode),
            ROUNDING=ROUNDINGS.index(self.nearest_mode),
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, *rest), (out,), width = inputs, outputs, gpu.program.constants["WIDTH"]
        spans = map(struct, x.shape[1:3], out.shape[1:3], map(float, self.scales or (0, 0)))
        arguments = x, rest[0] if rest else None, out, x.shape[0], x.shape[3] // width, *spans
        gpu("interpolate", up(out.size, 256 * width), 256, *arguments, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, shapes, sizes in (
            (cls("nearest", "asymmetric", "floor"), [(2, 7, 11, 16), (2, 13, 21, 16)], [13, 21]),
            (cls("linear", scales=(2.6, 0.7)), [(2, 7, 11, 5)], [18, 7]),
        ):
            arrays = [random.standard_normal(shape).astype(HALF) for shape in shapes]
            yield operator, [*arrays, np.array(sizes)]
