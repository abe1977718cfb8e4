"""What the LSTM and the GRU share: all but a cell's arithmetic."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from trtbuild.plugins.alarms import bad_data
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.recurrent.tiling import LEAST_SPREAD, Work, tilings
from trtbuild.plugins.spec import ALL_FLOATS, INT32, Dims, DType, Operator, Tensors, may_match
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array

DIRECTIONS = ("forward", "reverse", "bidirectional")
LARGEST = 4096
LSTM, GRU_RESET_FIRST, GRU_LINEAR_FIRST = range(3)
_OPTIONAL = "lhc"
_BAD_LENGTH = "a recurrent layer's sequence length is below 0, or above its input's steps"
_Item = TypeVar("_Item")


def pitch(hidden: int) -> int:
    """Return how many columns the weights have."""
    return -(-hidden // 8) * 8


@dataclass(frozen=True)
class Layer(Operator):
    """All the steps of a recurrent layer, from (x, weights, ...) to y and the last states.

    x is [T, B, D * H * 4]: the four sums of each unit, less their recurrent products. The weights
    are ONNX's R, with columns of zeros up to a multiple of 8. y is [T, B, D * H], and a state is
    [D, B, H]. A sequence of length 0 ends with states of 0, as in ONNX Runtime.
    """

    direction: str = "forward"
    given: str = "xw"
    """The inputs: x, the weights, and any of `l` (int32 lengths), `h` and `c` (first states)."""
    batch_first_x: bool = False
    batch_first_y: bool = False
    """Whether that tensor is [B, T, ...]."""
    constant_weights: bool = False
    """Whether no kernel writes the weights, so that they may be read while the one before runs."""

    family = "recurrent"
    gates: ClassVar[int]

    def __post_init__(self) -> None:
        self.require(self.direction in DIRECTIONS, f"a direction in {DIRECTIONS}")
        allowed = _OPTIONAL[: self.output_count]
        is_valid = self.given == "xw" + "".join(n for n in allowed if n in self.given)
        self.require(is_valid, f"`given` to be xw and then any of {allowed}, in that order")

    @property
    @abc.abstractmethod
    def cell(self) -> int:
        """Its kind, numbered as in layer.cuh."""

    @abc.abstractmethod
    def step(self, x: Array, weights: Array, *states: Array) -> tuple[Array, ...]:
        """Return the next states, each [B, H], from x as [4, B, H] and weights as [G, H, H]."""

    @property
    def directions(self) -> int:
        return 1 + (self.direction == "bidirectional")

    def work(self, hidden: int, batch: int) -> Work:
        return Work(hidden, max(batch, 1), self.directions, 1 + (self.cell == GRU_RESET_FIRST))

    def _optional(self, inputs: Sequence[_Item]) -> list[_Item | None]:
        return [*map(dict(zip(self.given, inputs, strict=True)).get, _OPTIONAL)]

    def _sizes(self, x: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return the steps, the batch and the hidden size."""
        return x[self.batch_first_x], x[not self.batch_first_x], weights[1] // self.gates

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return [index for index, name in enumerate(self.given) if name != "l"]

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == len(self.given), f"{len(self.given)} inputs")
        self.require(dtypes[0].name in ALL_FLOATS, f"one of {', '.join(ALL_FLOATS)}")
        wanted = [INT32 if name == "l" else dtypes[0] for name in self.given]
        self.require(list(dtypes) == wanted, "lengths in int32, and all else in one type")
        return [dtypes[0]] * self.output_count

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == len(shapes[1]) == 3, "x and weights of rank 3")
        (steps, batch, hidden), count = self._sizes(*shapes[:2]), self.directions
        if isinstance(hidden, int):
            self.require(0 < hidden <= LARGEST, f"a hidden size of at most {LARGEST}")
        fits = may_match(shapes[1], (count, self.gates * hidden, (hidden + 7) // 8 * 8))
        self.require(fits, f"weights of [D, {self.gates} * H, H rounded up to a multiple of 8]")
        self.require(may_match(shapes[0][2:], [count * hidden * 4]), "x of [T, B, D * H * 4]")
        state = count, batch, hidden
        for shape, wanted in zip(self._optional(shapes), ((batch,), state, state), strict=True):
            is_right = shape is None or may_match(shape, wanted)
            self.require(is_right, "lengths of [B], and states of [D, B, H]")
        rows = (batch, steps) if self.batch_first_y else (steps, batch)
        return [(*rows, count * hidden), *[state] * (self.output_count - 1)]

    def reference(self, *inputs: Array) -> list[Array]:
        (steps, batch, hidden), count = self._sizes(*(x.shape for x in inputs[:2])), self.directions
        lengths, *first = self._optional(inputs)
        lengths = np.full(batch, steps) if lengths is None else lengths
        if ((lengths < 0) | (lengths > steps)).any():
            raise bad_data(_BAD_LENGTH)
        x = inputs[0].swapaxes(0, int(self.batch_first_x)).astype(np.float32)
        x = np.moveaxis(x.reshape(steps, batch, count, hidden, 4), 4, 1)
        weights = inputs[1][..., :hidden].astype(np.float32).reshape(count, -1, hidden, hidden)
        y = np.zeros((steps, batch, count, hidden), np.float32)
        states = np.zeros((self.output_count - 1, count, batch, hidden), np.float32)
        for state, given in zip(states, first, strict=False):
            state[...] = 0 if given is None else given
        for d in range(count):
            for time in range(steps)[:: -1 if d or self.direction == "reverse" else 1]:
                new = self.step(x[time, :, :, d], weights[d].swapaxes(1, 2), *states[:, d])
                is_live = (time < lengths)[:, None]
                states[:, d] = np.where(is_live, new, states[:, d])
                y[time, :, d] = np.where(is_live, new[0], 0)
        states[:, :, lengths == 0] = 0
        joined = y.reshape(steps, batch, count * hidden).swapaxes(0, int(self.batch_first_y))
        return [result.astype(inputs[0].dtype, order="C") for result in (joined, *states)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 1))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        _, batch, hidden = self._sizes(inputs[0].shape, inputs[1].shape)
        constants: dict[str, Any] = {"T": inputs[0].dtype, "CELL": self.cell, "HIDDEN": hidden}
        plain = Program.of("recurrent/plain.cu", **constants)
        if inputs[0].dtype == np.float32:
            return [plain]
        found = tilings(self.work(int(hidden), usual(batch)), device)
        return [*(tiling.program(**constants) for tiling in found), plain]

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        steps, batch, hidden = self._sizes(inputs[0].shape, inputs[1].shape)
        if hidden < LEAST_SPREAD or inputs[0].dtype == np.float32:
            return []
        rounds = 1 + steps * self.work(hidden, 1).exchanges
        return [2 * rounds * self.directions * batch * pitch(hidden)]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (steps, batch, _), chosen = self._sizes(inputs[0].shape, inputs[1].shape), gpu.program
        sides = self.batch_first_x, self.batch_first_y
        strides = (n for is_first in sides for n in ((1, steps) if is_first else (batch, 1)))
        tensors = *inputs[:2], *self._optional(inputs), *[*outputs, None][:3]
        flags = int(self.direction == "reverse"), int(self.constant_weights)
        layer = struct(*tensors, *strides, steps, batch, self.directions, *flags)
        arguments = layer, gpu.alarm(_BAD_LENGTH) if "l" in self.given else None
        given = chosen.constants
        if "WARPS" not in given:
            shared = 12 * pitch(given["HIDDEN"])
            return gpu("recur", (batch, self.directions), 1024, *arguments, shared=shared, pdl=True)
        threads, shared = 32 * given["WARPS"], given["shared"]
        if "OCTETS" in given:
            gpu.zero(*scratch, *self.workspace(inputs, outputs))
            grid = given["blocks"], self.directions
            return gpu(
                "recur", grid, threads, *arguments, *scratch, shared=shared, cooperative=True
            )
        cluster = given["CLUSTER"]
        grid = -(-batch // (4 * given["CELLS"])) * cluster, self.directions
        return gpu("recur", grid, threads, *arguments, shared=shared, pdl=True, cluster=cluster)

    def example(
        self, random: np.random.Generator, dtype: str, steps: int, batch: int, hidden: int
    ) -> list[Array]:
        """Return inputs of those sizes. Any lengths range from whole to 0."""
        count, rows = self.directions, (batch, steps) if self.batch_first_x else (steps, batch)
        weights = random.uniform(-1, 1, (count, self.gates * hidden, hidden)) / hidden**0.5
        arrays = {
            "x": random.standard_normal((*rows, count * hidden * 4)),
            "w": np.pad(weights, ((0, 0), (0, 0), (0, -hidden % 8))),
            "l": random.permutation(np.linspace(steps, 0, batch)),
            "h": random.uniform(-1, 1, (count, batch, hidden)),
            "c": random.standard_normal((count, batch, hidden)),
        }
        return [arrays[name].astype(INT32 if name == "l" else dtype) for name in self.given]
