from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv.global_pool import MOST_PARTS, THREADS, parts_of
from trtbuild.plugins.conv.window import HALF, HALVES, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, may_match
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

MOST_UNITS = 7168
"""Of the channels and twice the hidden units together, so that their sums fit in shared memory."""


@dataclass(frozen=True)
class SqueezeExcite(Operator):
    """x [N,H,W,C] times `gate(activation(mean(x) @ first + bias) @ second + bias)`.

    The inputs are x, first [C,R], its bias, second [R,C] and its bias.
    """

    activation: str = "relu"
    alpha: float = 0.0
    gate: str = "sigmoid"
    gate_factor: float = 1.0
    """What the gate's input is multiplied by."""
    constant_weights: bool = False
    """Whether no kernel writes the weights, which may then be fetched early."""

    family = "conv"

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        is_typed = len(dtypes) == 5 and len(set(dtypes)) == 1 and dtypes[0].name in HALVES
        self.require(is_typed, "five inputs that are all float16 or all bfloat16")
        is_known = {self.activation, self.gate} <= ACTIVATIONS.keys()
        self.require(is_known, f"an activation and a gate in {', '.join(ACTIVATIONS)}")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, *weights = shapes
        self.require((len(x), len(weights[0])) == (4, 2), "an image and a matrix, of ranks 4 and 2")
        c, r = (size // 8 * 8 for size in weights[0])
        wanted = (c,), (c, r), (r,), (r, c), (c,)
        self.require(
            all(map(may_match, (x[3:], *weights), wanted)),
            "weights that suit its input, with both sizes in multiples of 8",
        )
        units = c + 2 * r
        self.require(
            not isinstance(units, int) or (c and r and units <= MOST_UNITS),
            f"some channels C and hidden units R, with C + 2R at most {MOST_UNITS}",
        )
        return [x]

    def reference(self, *inputs: Array) -> list[Array]:
        x, first, first_bias, second, second_bias = (array.astype(np.float32) for array in inputs)
        means = x.mean((1, 2), np.float64, keepdims=True)
        hidden = ACTIVATIONS[self.activation](means @ first + first_bias, self.alpha)
        gates = ACTIVATIONS[self.gate](self.gate_factor * (hidden @ second + second_bias), 0)
        return [(x * gates.astype(np.float32)).astype(inputs[0].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        batch, height, width, _ = map(usual, inputs[0].shape)
        channels, hidden = map(int, inputs[1].shape)
        program, found = Program.of("conv/excite.cu", T=inputs[0].dtype), []
        sizes = (8, 4, 2, 1) if device.architecture == 90 else (1,)
        for members in (n for n in sizes if 16 * n <= channels or n == 1):
            own = 8 * up(channels, 8 * members)
            sums, weights = 6 * own + (6 + 4 * members) * hidden, 4 * own * hidden
            is_staged = sums + weights <= (144 if device.architecture == 90 else 44) << 10
            parts = parts_of(device, batch * members, 4 * height * width * own)
            launched = program.launched(
                members=members, is_staged=is_staged, shared=sums + weights * is_staged
            )
            found += [launched.launched(parts=n) for n in (parts, 1 if parts > 1 else 3)]
        return found

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        batch, height, width, _ = inputs[0].shape
        return batch.bit_length(), (height * width).bit_length(), inputs[1].shape

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * MOST_PARTS * inputs[0].shape[0] * inputs[0].shape[3]]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (batch, height, width, channels), given = inputs[0].shape, gpu.program.constants
        parts, members, sizes = given["parts"], given["members"], (height * width, channels // 8)
        if not outputs[0].size:
            return
        if parts > 1:
            blocks = batch * parts * up(channels, 64)
            gpu("squeeze", blocks, THREADS, inputs[0], *scratch, *sizes, parts, pdl=True)
        problem = struct(
            *(*inputs, *outputs, *scratch, *sizes, inputs[1].shape[1], parts, members),
            *(given["is_staged"], self.constant_weights),
            *(
                number_of(self.activation),
                number_of(self.gate),
                float(self.alpha),
                float(self.gate_factor),
            ),
        )
        blocks = batch * parts * members
        gpu("excite", blocks, THREADS, problem, shared=given["shared"], pdl=True, cluster=members)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, image, hidden in (
            (
                cls(gate="hard_sigmoid", gate_factor=1.25, constant_weights=True),
                (3, 19, 11, 72),
                24,
            ),
            (cls("silu"), (2, 1, 2, 280), 264),
        ):
            c = image[3]
            shapes = image, (c, hidden), (hidden,), (hidden, c), (c,)
            arrays = [
                random.standard_normal(s) / (s[0] ** 0.5 if len(s) == 2 else 1) for s in shapes
            ]
            yield operator, [array.astype(HALF) for array in arrays]
