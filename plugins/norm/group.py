from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.norm.rows import BFLOAT16, PLAIN_ACTIVATIONS, SAME
from trtbuild.plugins.spec import ALL_FLOATS, FLOAT32, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array

_MOST_CHUNKS = 256


def slice_of(channels: int, groups: int) -> int | None:
    """Return the channels of one block: whole groups and whole packs, for at most 512 threads."""
    pack, least = math.gcd(channels, 8), min(16 * channels // groups, 64)
    unit = math.lcm(channels // groups, pack)
    most = min(max(unit, 512), 512 * pack)
    fitting = [n for n in range(unit, most + 1, unit) if channels % n == 0]
    return next((n for n in fitting if n >= least), max(fitting, default=None))


@dataclass(frozen=True)
class GroupNorm(Operator):
    """A GroupNorm of x [N, ..., C], with a float32 scale and bias for each channel."""

    groups: int = 1
    epsilon: float = 1e-5
    constant_weights: bool = False
    """Whether the scale and bias may be read before the kernel before this one has ended."""
    activation: str = "identity"
    to: str = SAME

    family = "norm"
    row_inputs = (0,)

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return (0,)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(list(dtypes[1:]) == [FLOAT32] * 2, "x, and a scale and a bias in float32")
        names = dtypes[0].name, dtypes[0].name if self.to == SAME else self.to
        self.require(set(names) <= set(ALL_FLOATS), "float32, float16 or bfloat16")
        self.require(self.activation in PLAIN_ACTIVATIONS, f"an activation in {PLAIN_ACTIVATIONS}")
        return [np.dtype(names[1])]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, *vectors = shapes
        self.require(len(x) > 1 and self.groups > 0, "a batch, channels and groups")
        is_alike = all(len(vector) == 1 and may_equal(vector[0], x[-1]) for vector in vectors)
        self.require(is_alike, "a scale and a bias for each channel")
        if isinstance(channels := x[-1], int):
            self.require(channels and channels % self.groups == 0, "groups of equal size")
            self.require(slice_of(channels, self.groups), "groups of at most 512 packs")
        return [x]

    def reference(self, *inputs: Array) -> list[Array]:
        x, scale, bias = inputs
        (dtype,), size = self.output_types([a.dtype for a in inputs]), len(scale) // self.groups
        if not x.size:
            return [x.astype(dtype)]
        with np.errstate(all="ignore"):
            y = x.astype(np.float32).reshape(len(x), -1, self.groups, size)
            y = y - y.mean((1, 3), np.float64, keepdims=True).astype(np.float32)
            variance = (y * y).mean((1, 3), np.float64, keepdims=True)
            y = (y / np.sqrt(variance + self.epsilon).astype(np.float32)).reshape(x.shape)
            return [ACTIVATIONS[self.activation](y * scale + bias, 0).astype(dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        channels = int(inputs[0].shape[-1])
        pack, group = math.gcd(channels, 8), channels // self.groups
        width = slice_of(channels, self.groups) or channels
        return Program.of(
            "norm/group.cu", X=inputs[0].dtype, Y=outputs[0].dtype, CHANNELS=channels, GROUP=group,
            SLICE=width, PACK=pack, RUN=math.gcd(group, pack), EARLY=self.constant_weights,
            THREADS=max(256, -(-width // pack // 32) * 32),
            ACTIVATION=number_of(self.activation),
        )  # fmt: skip

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [inputs[0].shape[0] * self.groups * _MOST_CHUNKS * 8]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        x, known = inputs[0], gpu.program.constants
        if not x.size:
            return
        images, pixels, threads = x.shape[0], math.prod(x.shape[1:-1]), known["THREADS"]
        slices, depth = (
            known["CHANNELS"] // known["SLICE"],
            threads * known["PACK"] // known["SLICE"],
        )
        chunks = 1
        if pixels > 8 * depth:  # Fewer do not repay a second kernel.
            wanted = 2 * gpu.processors // (images * slices)
            chunks = max(min(wanted, -(-pixels // (4 * depth)), _MOST_CHUNKS), 1)
        grid, sizes = (images * chunks, slices), (*scratch, pixels, chunks)
        if chunks > 1:
            gpu("group_sums", grid, threads, x, *sizes, pdl=True)
        gpu("group_norm", grid, threads, *inputs, *outputs, *sizes, float(self.epsilon), pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        def case(shape: tuple[int, ...], dtype: DType | type, mean: float) -> list[Array]:
            x = (random.standard_normal(shape) + mean).astype(dtype)
            return [x, *random.standard_normal((2, shape[-1]), np.float32)]

        yield cls(16, 1e-6, True, "silu"), case((2, 19, 23, 160), np.float16, 100)
        yield cls(7, to="float32"), case((3, 11, 21), BFLOAT16, 1)
