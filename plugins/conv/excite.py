from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv.global_pool import MOST_PARTS, THREADS, parts_of
from trtbuild.plugins.conv.window import HALF, HALVES, even, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensor, Tensors, may_match
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

MOST_UNITS = 2048
"""Hidden ones, so that those of eight channels fit in shared memory."""
_MOST_LOADS = 24
"""That a thread of `excite` makes in less time than another launch takes."""


def _slice(channels: int, hidden: int) -> int:
    """Return how many packs of eight channels a block takes."""
    return even(int(channels) // 8, min(MOST_UNITS // int(hidden), 8))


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
        self.require(
            c != 0 and (not isinstance(r, int) or 0 < r <= MOST_UNITS),
            f"some channels, and up to {MOST_UNITS} hidden units",
        )
        return [x]

    def reference(self, *inputs: Array) -> list[Array]:
        x, first, first_bias, second, second_bias = (array.astype(np.float32) for array in inputs)
        means = x.mean((1, 2), np.float64, keepdims=True)
        hidden = ACTIVATIONS[self.activation](means @ first.T + first_bias, self.alpha)
        gates = ACTIVATIONS[self.gate](self.gate_factor * (hidden @ second.T + second_bias), 0)
        return [(x * gates.astype(np.float32)).astype(inputs[0].dtype)]

    def constants(self) -> dict[str, Any]:
        """Return what excitation.cuh is compiled for."""
        return {"INNER": number_of(self.activation), "GATE": number_of(self.gate)}

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        (batch, height, width, _), dtype = map(usual, inputs[0].shape), inputs[0].dtype
        oldest, (hidden, channels) = 75 if dtype == HALF else 80, map(int, inputs[1].shape)
        program = Program.of("conv/excite.cu", T=dtype, oldest=oldest, **self.constants())
        own = _slice(channels, hidden)
        parts = parts_of(
            usual(device.processors), batch * up(channels, 8 * own), 16 * own * height * width
        )
        return [program.launched(parts=n) for n in dict.fromkeys((parts, up(parts, 2), MOST_PARTS))]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        batch, height, width, _ = inputs[0].shape
        return batch.bit_length(), (height * width).bit_length(), inputs[1].shape

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        hidden, channels = inputs[1].shape
        slot = 4 * inputs[0].shape[0] * hidden
        return [slot * MOST_PARTS * up(channels, 8 * _slice(channels, hidden)), slot]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, first, *_), (out,), parts = inputs, outputs, gpu.program.constants["parts"]
        if not out.size:
            return
        (batch, height, width, _), (hidden, channels) = x.shape, first.shape
        own = _slice(channels, hidden)
        slots, squeezing = parts * up(channels, 8 * own), struct(first, scratch[0], hidden)
        sizes = height * width, channels // 8, own, parts, self.constant_weights
        shared = 16 * hidden * (own | 1)
        gpu("squeeze", batch * slots, THREADS, x, squeezing, *sizes, shared=shared, pdl=True)
        self.excite(gpu, inputs, out, scratch, slots)

    def excite(
        self, gpu: Launcher, inputs: Tensors, out: Tensor, scratch: list[int], slots: int
    ) -> None:
        """Launch what follows once each image has that many slots in the first buffer."""
        (x, first, *weights), (filled, gathered) = inputs, scratch
        (batch, height, width, _), (hidden, channels) = x.shape, first.shape
        own, lanes, units = _slice(channels, hidden), min(max(1024 // hidden, 1), 16), hidden // 8
        if slots > _MOST_LOADS * lanes:
            gpu(
                "gather",
                batch * up(hidden, 32),
                THREADS,
                filled,
                gathered,
                slots,
                hidden // 4,
                pdl=True,
            )
            filled, slots = gathered, 1
        pixels, slices = height * width, batch * up(channels, 8 * own)
        rounds = up(up(pixels, 256 // own * 4) * slices, 4 * gpu.processors)
        pieces = up(pixels, 256 // own * 4 * rounds)
        problem = struct(
            *(x, out, filled, *weights, pixels, channels // 8, hidden, slots, own, pieces, lanes),
            *(self.constant_weights, float(self.alpha), float(self.gate_factor)),
        )
        shared = 16 * (2 * units + 3 * own + 8 * own * (units | 1)) + 4 * lanes * hidden
        gpu("excite", slices * pieces, 256, problem, shared=shared, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, image, hidden in (
            (
                cls(gate="hard_sigmoid", gate_factor=1.25, constant_weights=True),
                (3, 19, 11, 72),
                24,
            ),
            (cls(gate="hard_sigmoid"), (2, 1, 2, 88), 264),
        ):
            c = image[3]
            shapes = image, (hidden, c), (hidden,), (c, hidden), (c,)
            arrays = [
                random.standard_normal(s) / (s[1] ** 0.5 if len(s) == 2 else 1) for s in shapes
            ]
            yield operator, [array.astype(HALF) for array in arrays]
