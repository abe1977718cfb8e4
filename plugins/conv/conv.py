from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins import headers
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv import tiling
from trtbuild.plugins.conv.window import HALF, Windowed
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import FLOATS, Dims, DType, Tensor, Tensors, may_equal
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "identity": lambda x, alpha: x,
    "relu": lambda x, alpha: np.maximum(x, 0),
    "silu": lambda x, alpha: x / (1 + np.exp(-x)),
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "sigmoid": lambda x, alpha: 1 / (1 + np.exp(-x)),
}
RESIDUALS = ("none", "before", "after")


@dataclass(frozen=True)
class Conv(Windowed):
    """A convolution, from x [N,H,W,C], filters [K,R,S,C], bias, [residual] to [N,P,Q,K]."""

    activation: str = "identity"
    alpha: float = 0.0
    residual: str = "none"
    """Whether it is added before or after the activation."""
    channels_first: bool = False
    """Whether x is [N,C,H,W], and perhaps float32. Only where `tiling.is_stem` holds."""

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.activation in ACTIVATIONS, f"an activation in {', '.join(ACTIVATIONS)}")
        self.require(self.residual in RESIDUALS, f"a residual in {', '.join(RESIDUALS)}")
        count = 3 + (self.residual != "none")
        self.require(len(dtypes) == count, f"{count} inputs")
        is_typed = len(set(dtypes[self.channels_first :])) == 1 and dtypes[0].name in FLOATS
        kinds = ["float16"] if self.channels_first else FLOATS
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
            may_equal(channels, filters[3]) and may_equal(bias[0], filters[0]),
            "filters and a bias that suit its input",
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
        y = sum((np.tensordot(tap, filters[:, r, s], (3, 1)) for tap, (r, s) in taps), bias)
        y = ACTIVATIONS[self.activation](
            y + residual[0] if self.residual == "before" else y, self.alpha
        )
        return y + residual[0] if self.residual == "after" else y

    def reference(self, *inputs: Array) -> list[Array]:
        return [self.exact(*inputs, dtype=np.float32).astype(inputs[1].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        x, filters = inputs[:2]
        if filters.dtype != HALF:
            return [Program.of("conv/plain.cu").launched(PIXELS=64, FILTERS=64)]
        is_stem = tiling.is_stem(self, filters.shape)
        self.require(
            is_stem or not self.channels_first, "few channels and a small window, to read NCHW"
        )
        pixels = usual(math.prod(outputs[0].shape[:3]))
        device = Device(device.architecture, usual(device.processors))
        found = [tiling.stem(self, filters.shape, x.dtype, self.channels_first)] if is_stem else []
        if device.architecture == 90 and tiling.suits_hopper(self, filters.shape):
            found += tiling.hopper(device, pixels, filters.shape, self.residual != "none")
        if self.channels_first or (found and not headers.has_cutlass()):
            return found
        return found + tiling.cutlass(device, pixels, filters.shape)

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        """Return a key that sizes within a fifth of each other share."""
        pixels = max(math.prod(outputs[0].shape[:3]), 1)
        return round(4 * math.log2(pixels)), inputs[1].shape, self.strides, self.residual != "none"

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, filters, bias, *rest), (out,), given = inputs, outputs, gpu.program.constants
        (batch, *image, channels), (count, *window, _) = self._image(x.shape), filters.shape
        if not out.size:
            return None
        residual, pixels = rest[0] if rest else out, out.size // count
        problem = struct(
            *(x, filters, bias, residual, out, batch, channels, count),
            *self.axes(image, window, out.shape[1:3]),
            *(
                list(ACTIVATIONS).index(self.activation),
                RESIDUALS.index(self.residual),
                float(self.alpha),
            ),
        )
        across = -(-count // given["FILTERS"])
        if "CHANNELS_FIRST" in given:
            patches = batch * -(-out.shape[1] // 8) * -(-out.shape[2] // 16)
            return gpu(
                "convolve", (min(patches, 4 * gpu.processors), across), 128, problem, pdl=True
            )
        blocks = -(-pixels // given["PIXELS"]) * across
        if "GROUPS" not in given:
            return gpu("convolve", blocks, 128 if out.dtype == HALF else 256, problem)

        def matrix(tensor: Tensor, width: int, tile: Sequence[int]) -> object:
            return gpu.tensor_map(
                tensor.pointer,
                (width, pixels, 1, 1),
                (width, tensor.size, tensor.size),
                (*tile, 1, 1),
            )

        is_pointwise = (*window, *self.strides, *self.pads) == (1, 1, 1, 1, 0, 0, 0, 0)
        tile, taps = (given["DEPTH"], given["PIXELS"]), math.prod(window)
        maps = [
            matrix(x, channels, tile)
            if is_pointwise
            else gpu.pixel_map(x, tiling.corners(self, window), self.strides, tile),
            gpu.tensor_map(
                filters.pointer,
                (channels, taps, count, 1),
                (channels, channels * taps, filters.size),
                (given["DEPTH"], 1, given["FILTERS"], 1),
            ),
            *(matrix(tensor, count, (min(given["FILTERS"], 64), 64)) for tensor in (residual, out)),
        ]
        return gpu(
            "convolve",
            blocks * given["split_k"],
            128 * given["GROUPS"] + 32,
            *(problem, *maps, is_pointwise, given["stages"], given["split_k"], given["out_offset"]),
            shared=given["shared"],
            pdl=True,
            cluster=given["split_k"],
        )

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        same = (1, 1), (1, 1, 1, 1)
        for operator, x, filters in (
            (cls(*same, activation="relu", residual="before"), (2, 13, 11, 136), (264, 3, 3, 136)),
            (cls(activation="silu", residual="after"), (3, 19, 7, 24), (40, 1, 1, 24)),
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
