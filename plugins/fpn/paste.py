from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.fpn.levels import varied_boxes
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import FLOATS, INT64, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class PasteMasks(Operator):
    """Mask pasting, from [N,1,M,M], inclusive int64 boxes [N,4] and (H, W) to [N,1,H,W].

    Each mask is resized, bilinearly, to its box. The rest of its image is zero.
    """

    single_takes_first: bool = False
    """Whether a box one pixel thick takes the mask's edge (`pytorch_half_pixel`) or its middle."""

    family = "fpn"
    shape_input_count = 1
    row_inputs = (0, 1)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        typed = list(dtypes[1:]) == [INT64] and dtypes[0].name in FLOATS
        self.require(typed, "float32 or float16 masks, and int64 boxes")
        return [dtypes[0]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        masks, boxes = shapes
        ranks = len(masks), len(boxes), len(values[0])
        agree = ranks == (4, 2, 2) and all(map(may_equal, (*boxes, 1), (masks[0], 4, masks[1])))
        self.require(agree and 0 not in masks[2:], "masks [N,1,M,M], boxes [N,4] and two sizes")
        return [(masks[0], 1, *values[0])]

    def reference(self, *inputs: Array) -> list[Array]:
        masks, boxes, size = inputs
        images = np.zeros((len(masks), 1, *size), masks.dtype)
        for image, mask, box in zip(images[:, 0], masks[:, 0], boxes.tolist(), strict=True):
            region = []
            for axis, (first, last) in enumerate((box[1::2], box[0::2])):
                pixels = np.arange(*np.clip([first, last + 1.0], 0, size[axis]).astype(int))
                mask = self._resize(mask, axis, pixels - float(first), last + 1 - first)
                region.append(pixels)
            image[np.ix_(*region)] = mask
        return [images]

    def _resize(self, mask: Array, axis: int, pixels: Array, length: int) -> Array:
        size = mask.shape[axis]
        at = (pixels.astype(np.float32) + 0.5) / (np.float32(max(length, 1)) / size) - 0.5
        at = np.clip(at * (length != 1 or not self.single_takes_first), 0, size - 1)
        low, part = at.astype(int), (at - np.floor(at)).reshape(-1, *[1] * (1 - axis))
        result: Array = (
            mask.take(low, axis) * (1 - part) + mask.take(low + 1, axis, mode="clip") * part
        )
        return result

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("fpn/paste.cu", T=inputs[0].dtype)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (masks, _), (images,) = inputs, outputs
        gpu.zero(images.pointer, images.nbytes)
        sizes = *masks.shape[2:], *images.shape[2:], self.single_takes_first
        gpu("paste", (masks.shape[0], 32), 256, *inputs, images, *sizes)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for single, dtype in ((False, "float32"), (True, "float16")):
            boxes = varied_boxes(random, 19).astype(INT64)
            boxes[:3] = (5, 5, 5, 40), (9, 9, 3, 3), (-(2**63), 0, -(2**63), 7)
            masks = random.random((19, 1, 30, 28)).astype(dtype)
            yield cls(single), [masks, boxes, np.array([111, 189], INT64)]
