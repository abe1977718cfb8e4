"""OpenMMLab's deformable convolutions, which ONNX Runtime cannot run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from trtbuild.plugins.deform.columns import DeformColumns
from trtbuild.plugins.spec import Dims, DType, Foreign, may_equal, may_match
from trtbuild.shapes.feeds import Array

T = TypeVar("T")


@dataclass(frozen=True)
class MmcvDeformConv(Foreign):
    """(x, offset, weights, optional bias) to the convolution."""

    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    """MMCV writes (H, W), and MMDeploy (H, H, W, W)."""
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    deform_groups: int = 1

    family = "deform"
    stands_in_for = "MMCVDeformConv2d"
    weights_at: ClassVar[int] = 2

    def parts(self, inputs: Sequence[T]) -> tuple[Sequence[T], T, Sequence[T]]:
        """Return what is sampled, the weights, and the bias if there is one."""
        at = self.weights_at
        self.require(len(inputs) in (at + 1, at + 2), f"{at + 1} inputs, and perhaps a bias")
        return inputs[:at], inputs[at], inputs[at + 1 :]

    def columns(self, weights: Dims) -> DeformColumns:
        window = tuple(size for size in weights[2:] if isinstance(size, int))
        self.require(len(weights) == 4 and len(window) == 2, "filters of a fixed height and width")
        strides, dilations, pads = (
            given * 2 if len(given) == 1 else given
            for given in (self.stride, self.dilation, self.padding)
        )
        pads = pads * 2 if len(pads) == 2 else pads[::2] + pads[1::2]
        return DeformColumns(strides, dilations, pads, window, self.groups, self.deform_groups)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        return DeformColumns().output_types(self.parts(dtypes)[0])

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        sampled, weights, bias = self.parts(shapes)
        self.columns(weights).output_shapes(sampled, [])
        x, offsets, *_ = sampled
        agree = may_equal(x[1], weights[1] * self.groups)
        agree &= may_equal(weights[0], weights[0] // self.groups * self.groups)
        self.require(agree, "filters that suit its channels and groups")
        self.require(all(may_match(b, weights[:1]) for b in bias), "a bias for each filter")
        return [(x[0], weights[0], *offsets[2:])]

    def reference(self, *inputs: Array) -> list[Array]:
        sampled, weights, bias = self.parts([given.astype(np.float32) for given in inputs])
        (columns,) = self.columns(weights.shape).reference(*sampled)
        y = weights.reshape(self.groups, -1, columns.shape[2]) @ columns
        y = y.reshape(len(y), len(weights), *sampled[1].shape[2:])
        return [(y + sum(b[:, None, None] for b in bias)).astype(inputs[0].dtype)]


@dataclass(frozen=True)
class MmcvModulatedDeformConv(MmcvDeformConv):
    """(x, offset, mask, weights, optional bias) to the convolution."""

    stands_in_for = "MMCVModulatedDeformConv2d"
    weights_at = 3
