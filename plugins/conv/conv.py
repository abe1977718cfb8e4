from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins import headers
from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv import narrow, tiling
from trtbuild.plugins.conv.window import HALF, HALVES, Windowed, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import ALL_FLOATS, Dims, DType, Tensor, Tensors, may_equal
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

RESIDUALS = ("none", "before", "after")
_COMMON = ("identity", "relu", "hard_swish", "silu")
"""The activations that every program has."""


@dataclass(frozen=True)
class Conv(Windowed):
    """A convolution, from x [N,H,W,C], filters [K,R,S,C/G], bias, [residual] to [N,P,Q,K]."""

    activation: str = "identity"
    alpha: float = 0.0
    residual: str = "none"
    """Whether it is added before or after the activation."""
    channels_first: bool = False
    """Whether x is [N,C,H,W], and perhaps float32. Only where `tiling.is_stem` holds."""
    groups: int = 1
    constant_weights: bool = False
    """Whether no kernel writes the filters and the bias, which may then be fetched early."""

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.activation in ACTIVATIONS, f"an activation in {', '.join(ACTIVATIONS)}")
        self.require(self.residual in RESIDUALS, f"a residual in {', '.join(RESIDUALS)}")
        self.require(self.groups > 0, "at least one group")
        count = 3 + (self.residual != "none")
        self.require(len(dtypes) == count, f"{count} inputs")
        is_typed = len(set(dtypes[self.channels_first :])) == 1 and dtypes[0].name in ALL_FLOATS
        kinds = HALVES if self.channels_first else ALL_FLOATS
        self.require(
            is_typed and dtypes[1].name in kinds, f"inputs that are all {' or all '.join(kinds)}"
        )
        return [dtypes[1]]

    def _image(self, x: Sequence[Any]) -> Sequence[Any]:
        return [x[axis] for axis in (0, 2, 3, 1)] if self.channels_first else x

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, filters, bias, *residual = shapes
        self.require([*map(len, shapes[:3])] == [4, 4, 1], "inputs of ranks 4, 4 and 1")
        batch, *image, channels = self._image(x)
        self.require(
            may_equal(channels, filters[3] * self.groups)
            and may_equal(bias[0], filters[0])
            and may_equal(filters[0] // self.groups * self.groups, filters[0]),
            "filters and a bias that suit its input and its groups",
        )
        out = (batch, *self.slid(image, filters[1:3]), filters[0])
        self.require(
            all(len(r) == 4 and all(map(may_equal, r, out)) for r in residual),
            "a residual like its result",
        )
        return [out]

    def exact(self, *inputs: Array, dtype: type = np.float64) -> Array:
        upcast: list[Array] = [array.astype(inputs[1].dtype).astype(dtype) for array in inputs]
        x, filters, bias, *residual = upcast
        x = x.transpose(0, 2, 3, 1) if self.channels_first else x
        taps = zip(
            self.taps(x, filters.shape[1:3], 0), np.ndindex(*filters.shape[1:3]), strict=True
        )
        y = sum((self._product(tap, filters[:, r, s]) for tap, (r, s) in taps), bias)
        y = ACTIVATIONS[self.activation](
            y + residual[0] if self.residual == "before" else y, self.alpha
        )
        return y + residual[0] if self.residual == "after" else y

    def _product(self, x: Array, filters: Array) -> Array:
        """Return the pixels [N,P,Q,C] times one tap of the filters, [K,C/G]."""
        count, depth = filters.shape
        if depth == 1:
            return x.repeat(count // self.groups, 3) * filters[:, 0]
        pixels = x.reshape(-1, self.groups, depth).transpose(1, 0, 2)
        y = pixels @ filters.reshape(self.groups, -1, depth).transpose(0, 2, 1)
        return y.transpose(1, 0, 2).reshape(*x.shape[:3], count)

    def reference(self, *inputs: Array) -> list[Array]:
        return [self.exact(*inputs, dtype=np.float32).astype(inputs[1].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def maker(self, dtype: DType) -> tiling.Make:
        rare = 0 if self.activation in _COMMON else number_of(self.activation)
        oldest = 80 if dtype.name == "bfloat16" else 75
        return functools.partial(Program.of, T=dtype, RARE=rare, oldest=oldest)

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        (x, weights, *_), has_residual = inputs, self.residual != "none"
        filters = tuple(map(int, weights.shape))
        make = self.maker(weights.dtype)
        direct = make("conv/direct.cu", R=filters[1], S=filters[2])
        if weights.dtype.name not in HALVES:
            plain = make("conv/plain.cu").launched(PIXELS=64, FILTERS=64)
            return [plain if self.groups == 1 else direct]
        is_stem = self.groups == 1 and tiling.is_stem(self, filters)
        self.require(
            is_stem or not self.channels_first, "few channels and a small window, to read NCHW"
        )
        if is_stem:
            stem = tiling.stem(make, self, filters, x.dtype, self.channels_first)
            return [stem.launched(crowd=crowd) for crowd in (4, 2, 3, 6)]
        out = tuple(map(usual, outputs[0].shape))
        pixels, device = math.prod(out[:3]), Device(device.architecture, usual(device.processors))
        found = []
        if self.groups == 1 and tiling.is_thin(self, filters, pixels):
            found += tiling.thin(make, filters)
        if self.groups > 1 and narrow.suits(filters, self.groups):
            own = functools.partial(make, "conv/narrow.cu", HAS_RESIDUAL=has_residual)
            found += narrow.programs(own, self, device, out, filters)
        elif device.architecture == 90 and tiling.suits_hopper(self, filters, self.groups):
            found += tiling.hopper(make, device, pixels, filters, self.groups, has_residual)
        if self.groups > 1 and filters[3] < 8:
            return [*found, direct]
        if self.groups == 1 and weights.dtype == HALF and headers.has_cutlass():
            found += tiling.cutlass(make, device, pixels, filters)
        return [*found, tiling.portable(make, device, pixels, filters)]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        """Return a key that sizes within a fifth of each other share."""
        pixels = max(math.prod(outputs[0].shape[:3]), 1)
        key = round(4 * math.log2(pixels)), inputs[1].shape, self.strides, self.residual != "none"
        return (
            key if self.groups == 1 else (*key, self.groups, self.dilations, outputs[0].shape[1:3])
        )

    def problem(self, inputs: Tensors, out: Tensor) -> object:
        (x, filters, bias, *rest), (count, *window, _) = inputs, inputs[1].shape
        batch, *image, channels = self._image(x.shape)
        return struct(
            *(x, filters, bias, rest[0] if rest else out, out, batch, channels, count, self.groups),
            *self.axes(image, window, out.shape[1:3]),
            *(number_of(self.activation), RESIDUALS.index(self.residual), float(self.alpha)),
            self.constant_weights,
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, filters, _, *rest), (out,), given = inputs, outputs, gpu.program.constants
        if not out.size:
            return
        (batch, high, wide, count), problem = out.shape, self.problem(inputs, out)
        kind, run = Path(gpu.program.source).stem, functools.partial(gpu, "convolve", pdl=True)
        pixels = batch * high * wide
        across = up(count // self.groups, given.get("FILTERS", 1)) * self.groups
        blocks = up(pixels, given.get("PIXELS", 1)) * across
        if kind == "narrow":
            narrow.launch(gpu, out.shape, problem)
        elif kind == "direct":
            run(up(batch * high * up(wide, 4) * count, 256), 256, problem)
        elif kind == "thin":
            grid = up(pixels, given["threads"]), given["shares"]
            run(grid, given["threads"], problem, shared=given["shared"])
        elif kind == "stem":
            patches = batch * up(high, 8) * up(wide, 16)
            each = up(patches * across, given["crowd"] * gpu.processors)
            run((up(patches, each), across), 128, problem)
        elif kind == "hopper":
            run(
                blocks * given["split_k"],
                128 * given["GROUPS"] + 32,
                *(problem, *self._for_tma(gpu, x, filters, rest[0] if rest else out, out)),
                *(given[n] for n in ("depth", "stages", "split_k", "out_offset", "inbox_offset")),
                shared=given["shared"],
                cluster=given["split_k"],
            )
        else:
            run(blocks, 256 if kind == "plain" else 128, problem, pdl=kind == "portable")

    def _for_tma(self, gpu: Launcher, x: Tensor, filters: Tensor, *results: Tensor) -> list[object]:
        """Return the tensor maps of hopper.cu, and whether the first is a plain matrix's."""
        (count, *window, depth), given = filters.shape, gpu.program.constants
        pixels, taps, own = math.prod(results[0].shape[:3]), math.prod(window), count // self.groups
        is_pointwise = self.is_pointwise(window)
        tile, channels = (given["depth"], given["PIXELS"]), x.shape[3]
        return [
            gpu.tensor_map(
                x.pointer, (channels, pixels, 1, 1), (channels, x.size, x.size), (*tile, 1, 1)
            )
            if is_pointwise
            else gpu.pixel_map(x, tiling.corners(self, window), self.strides, tile),
            gpu.tensor_map(
                filters.pointer,
                (depth, taps, count, 1),
                (depth, depth * taps, filters.size),
                (given["depth"], 1, given["FILTERS"], 1),
            ),
            *(
                gpu.tensor_map(
                    tensor.pointer,
                    (own, self.groups, pixels, 1),
                    (own, count, tensor.size),
                    (min(given["FILTERS"], 64), 1, 16, 1),
                )
                for tensor in results
            ),
            is_pointwise,
        ]

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        same = (1, 1), (1, 1, 1, 1)
        for operator, x, filters in (
            (cls(*same, activation="relu", residual="before"), (2, 13, 11, 136), (264, 3, 3, 136)),
            (cls(activation="silu", residual="after"), (3, 79, 71, 24), (40, 1, 1, 24)),
            (cls(*same, groups=3, constant_weights=True), (2, 9, 7, 72), (120, 3, 3, 24)),
            (
                cls((2, 1), (2, 1, 0, 2), (1, 2), "hard_swish", 0, "after", groups=40),
                (2, 19, 21, 40),
                (40, 5, 3, 1),
            ),
            (
                cls((2, 3), (0, 2, 3, 1), (2, 1), "leaky_relu", 0.125),
                (2, 23, 29, 16),
                (72, 3, 2, 16),
            ),
            (
                cls((2, 2), (3, 3, 3, 3), (1, 1), "relu", channels_first=True),
                (2, 3, 37, 45),
                (72, 7, 7, 3),
            ),
            (cls(*same, (1, 2), "sigmoid", residual="after"), (1, 17, 19, 1), (11, 3, 3, 1)),
            (cls((2, 2), residual="before"), (2, 9, 15, 37), (19, 1, 3, 37)),
        ):
            arrays = [random.standard_normal(shape) for shape in (x, filters, filters[:1])]
            arrays[1] /= math.sqrt(math.prod(filters[1:]))
            (out,) = operator.output_shapes([array.shape for array in arrays], [])
            arrays += [random.standard_normal(out)] if operator.residual != "none" else []  # type: ignore[arg-type]
            first = arrays[0].astype(np.float32 if operator.channels_first else HALF)
            yield operator, [first, *(array.astype(HALF) for array in arrays[1:])]
        yield operator, [array.astype(np.float32) for array in arrays]
