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

MOST_UNITS = 5120
"""Of the channels and twice the hidden units together, so that their sums fit in shared memory."""


@dataclass(frozen=True)
class SqueezeExcite(Operator):
    """x [N,H,W,C] times `gate(second @ activation(first @ mean(x) + bias) + bias)`.

    The inputs are x, first [R,C], its bias, second [C,R] and its bias.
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
        r, c = (size // 8 * 8 for size in weights[0])
        wanted = (c,), (r, c), (r,), (c, r), (c,)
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
        hidden = ACTIVATIONS[self.activation](means @ first.T + first_bias, self.alpha)
        gates = ACTIVATIONS[self.gate](self.gate_factor * (hidden @ second.T + second_bias), 0)
        return [(x * gates.astype(np.float32)).astype(inputs[0].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        """Return each size of cluster, with as many pixels to a block as fit, and with few."""
        x, (hidden, channels) = inputs[0], map(int, inputs[1].shape)
        pixels, units, is_hopper = (
            usual(x.shape[1] * x.shape[2]),
            hidden // 8,
            device.architecture == 90,
        )
        program = Program.of("conv/excite.cu", T=x.dtype, oldest=75 if x.dtype == HALF else 80)
        slices = up(channels, 64)
        blocks, each = usual(x.shape[0]) * slices, 2 * pixels * channels // slices
        program = program.launched(parts=parts_of(usual(device.processors), blocks, each))
        room, found = (220 if is_hopper else 63) << 10, []
        for members in (n for n in (8, 4, 2, 1) if n == 1 or (is_hopper and 8 * n <= channels)):
            own = up(channels, 8 * members)
            sums = 16 * (1 + 2 * (units + own + max(own, 16))) + 4 * members * hidden
            weights, row = 16 * (hidden * (own | 1) + 8 * own * (units | 1)), 16 * (own | 1)
            is_staged = sums + weights <= 0.7 * room
            fixed = sums + weights * is_staged
            for most in {min(room - fixed, limit) // row for limit in (112 << 10, 24 << 10)}:
                # One launch is best, and then whole cache lines unless the weights are large.
                cost = (0, -members) if pixels <= most else (1, weights + 5e4 * members + most)
                settings = {"members": members, "is_staged": is_staged, "most": most, "row": row}
                found.append((cost, program.launched(fixed=fixed, **settings)))
        return [program for _, program in sorted(found, key=lambda pair: pair[0])]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        batch, height, width, _ = inputs[0].shape
        return batch.bit_length(), (height * width).bit_length(), inputs[1].shape

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * MOST_PARTS * inputs[0].shape[0] * inputs[0].shape[3]]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (batch, height, width, channels), given = inputs[0].shape, gpu.program.constants
        if not outputs[0].size:
            return
        pixels, members, slices = height * width, given["members"], batch * up(channels, 64)
        pieces, parts, sizes = up(pixels, given["most"]), given["parts"], (pixels, channels // 8)
        if pieces > 1:
            gpu("squeeze", slices * parts, THREADS, inputs[0], *scratch, *sizes, parts, pdl=True)
        problem = struct(
            *(*inputs, *outputs, *scratch, *sizes, inputs[1].shape[0], parts, pieces, members),
            *(given["is_staged"], self.constant_weights),
            *(number_of(self.activation), number_of(self.gate)),
            *(float(self.alpha), float(self.gate_factor)),
        )
        blocks, shared = (
            batch * pieces * members,
            given["fixed"] + up(pixels, pieces) * given["row"],
        )
        gpu("excite", blocks, THREADS, problem, shared=shared, pdl=True, cluster=members)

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
            shapes = image, (hidden, c), (hidden,), (c, hidden), (c,)
            arrays = [
                random.standard_normal(s) / (s[1] ** 0.5 if len(s) == 2 else 1) for s in shapes
            ]
            yield operator, [array.astype(HALF) for array in arrays]
