from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv import narrow
from trtbuild.plugins.conv.conv import Conv
from trtbuild.plugins.conv.excite import SqueezeExcite
from trtbuild.plugins.conv.window import HALF, Windowed, up
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Tensors
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape


@dataclass(frozen=True)
class ExcitedConv(Windowed):
    """A Conv with narrow groups and no residual, and then a SqueezeExcite, which it pools for.

    The inputs are the first one's three, and the second one's four weights.
    """

    groups: int = 1
    activation: str = "identity"
    alpha: float = 0.0
    inner: str = "relu"
    """The SqueezeExcite's activation."""
    inner_alpha: float = 0.0
    gate: str = "sigmoid"
    gate_factor: float = 1.0
    constant_weights: bool = False

    @classmethod
    def of(cls, conv: Conv, excite: SqueezeExcite) -> Self:
        return cls(
            *(conv.strides, conv.pads, conv.dilations, conv.groups, conv.activation, conv.alpha),
            *(excite.activation, excite.alpha, excite.gate, excite.gate_factor),
            constant_weights=conv.constant_weights and excite.constant_weights,
        )

    @property
    def conv(self) -> Conv:
        plain = Conv(self.strides, self.pads, self.dilations, self.activation, self.alpha)
        return replace(plain, groups=self.groups, constant_weights=self.constant_weights)

    @property
    def excitation(self) -> SqueezeExcite:
        return SqueezeExcite(
            self.inner, self.inner_alpha, self.gate, self.gate_factor, self.constant_weights
        )

    def suits(self, filters: Shape, hidden: int) -> bool:
        """Return whether an image of any size has a patch that fits in shared memory."""
        return narrow.suits(filters, self.groups) and bool(
            narrow.programs(self._make(HALF), self, Device(75, 40), (1, 9, 8), filters, hidden)
        )

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        return self.excitation.output_types([*self.conv.output_types(dtypes[:3]), *dtypes[3:]])

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        (image,) = self.conv.output_shapes(shapes[:3], values)
        return self.excitation.output_shapes([image, *shapes[3:]], values)

    def reference(self, *inputs: Array) -> list[Array]:
        return self.excitation.reference(*self.conv.reference(*inputs[:3]), *inputs[3:])

    def _make(self, dtype: DType) -> functools.partial[Program]:
        constants = self.excitation.constants() | {"HAS_RESIDUAL": False}
        return functools.partial(self.conv.maker(dtype), "conv/excited.cu", **constants)

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 40))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        filters, hidden = tuple(map(int, inputs[1].shape)), int(inputs[3].shape[0])
        self.require(self.suits(filters, hidden), "narrow groups, and a small window")
        out = tuple(map(usual, outputs[0].shape))
        device = Device(device.architecture, usual(device.processors))
        return narrow.programs(self._make(inputs[0].dtype), self, device, out, filters, hidden)

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        return self.conv.tuning_key(inputs[:3], outputs), inputs[3].shape

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        """Return room for the smallest patches' slots, and for one more for each image."""
        batch, high, wide, channels = outputs[0].shape
        slot = 4 * batch * inputs[3].shape[0]
        return [slot * up(channels, 16) * up(high, 4) * up(wide, 4), slot]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (out,), first = outputs, inputs[3]
        if out.size:
            squeezing = struct(first, scratch[0], first.shape[0])
            slots = narrow.launch(gpu, out.shape, self.conv.problem(inputs[:3], out), squeezing)
            self.excitation.excite(gpu, [out, *inputs[3:]], out, scratch, slots)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        shapes = (2, 19, 21, 72), (72, 3, 3, 1), (72,), (24, 72), (24,), (72, 24), (72,)
        arrays = [random.standard_normal(s) / (3 if s[1:] else 1) for s in shapes]
        operator = cls(pads=(1, 1, 1, 1), groups=72, activation="relu", constant_weights=True)
        yield operator, [array.astype(HALF) for array in arrays]
