"""Paddle's two operators on proposals, with padded outputs whose counts stay on the device.

Rows are grouped by image, and those after the last image's are padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import array, struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.fpn import levels
from trtbuild.plugins.fpn.levels import MOST_LEVELS, Levels
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import FLOATS, INT32, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product


def _images(counts: Array, rows: int) -> Array:
    """Return the image of each row that is not padding."""
    return np.repeat(np.arange(len(counts)), np.maximum(counts, 0))[:rows]


def _is_boxes(shape: Dims) -> bool:
    return len(shape) == 2 and may_equal(shape[1], 4)


@dataclass(frozen=True)
class DistributeFpnProposals(Operator):
    """Paddle's sorting of rois [R,4] and counts [B] into levels, with a restore index.

    With the levels trimmed and joined, `joined[restore_index]` is the input. It is -1 for padding.
    """

    min_level: int = 2
    max_level: int = 5
    refer_level: int = 4
    refer_scale: float = 224.0
    pixel_offset: bool = False

    family = "fpn"
    output_count = 3

    @property
    def _count(self) -> int:
        return self.max_level - self.min_level + 1

    def _levels(self) -> Levels:
        reference = self.refer_level, self.refer_scale, self.pixel_offset
        return levels.by_formula("paddle", self.min_level, self._count, *reference)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        typed = list(dtypes[1:]) == [INT32] and dtypes[0].name in FLOATS
        self.require(typed, "float32 or float16 rois, and int32 counts")
        self.require(0 < self._count <= MOST_LEVELS, f"1 to {MOST_LEVELS} levels")
        return [dtypes[0], INT32, INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        rois, counts = shapes
        self.require(_is_boxes(rois) and len(counts) == 1, "rois [R,4] and counts [B]")
        return [(self._count, rois[0], 4), (self._count, counts[0]), (rois[0], 1)]

    def reference(self, *inputs: Array) -> list[Array]:
        rois, counts = inputs
        images = _images(counts, len(rois))
        chosen = self._levels().of(rois[: len(images)])
        by_level = np.zeros((self._count, *rois.shape), rois.dtype)
        level_counts = np.zeros((self._count, len(counts)), INT32)
        np.add.at(level_counts, (chosen, images), 1)
        for level, found in enumerate(level_counts.sum(1)):
            by_level[level, :found] = rois[: len(images)][chosen == level]
        restore = np.full((len(rois), 1), -1, INT32)
        restore[np.argsort(chosen, kind="stable"), 0] = np.arange(len(images))
        return [by_level, level_counts, restore]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("fpn/proposals.cu", T=inputs[0].dtype)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        for output in outputs[:2]:
            gpu.zero(output.pointer, output.nbytes)
        sizes = inputs[0].shape[0], inputs[1].size
        gpu("distribute", 1, 1024, *inputs, *outputs, self._levels().as_struct(), *sizes)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for offset, dtype, counts in ((True, "float32", [989, 0, 700]), (False, "float16", [19])):
            rois = levels.varied_boxes(random, sum(counts) + 11).astype(dtype)
            yield cls(pixel_offset=offset), [rois, np.array(counts, INT32)]


@dataclass(frozen=True)
class CollectFpnProposals(Operator):
    """Paddle's choice of the batch's best N rois, from each level's rois, scores and counts."""

    post_nms_top_n: int = 1000

    family = "fpn"
    output_count = 2

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        count, odd = divmod(len(dtypes), 2)
        self.require(odd and 0 < count <= MOST_LEVELS, f"1 to {MOST_LEVELS} levels")
        alike = len(set(dtypes[:-1])) == 1 and dtypes[0].name in FLOATS
        self.require(alike and dtypes[-1] == INT32, "float32 or float16 levels, and int32 counts")
        return [dtypes[0], INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        count, counts = len(shapes) // 2, shapes[-1]
        for rois, scores in zip(shapes[:count], shapes[count:-1], strict=True):
            self.require(_is_boxes(rois) and may_equal(rois[0], product(scores)), "a score a box")
        self.require(len(counts) == 2 and may_equal(counts[0], count), "counts [L,B]")
        self.require(self.post_nms_top_n > 0, "a positive post_nms_top_n")
        return [(self.post_nms_top_n, 4), counts[1:]]

    def reference(self, *inputs: Array) -> list[Array]:
        counts = inputs[-1]
        images = [_images(own, len(rois)) for own, rois in zip(counts, inputs, strict=False)]
        rois, scores = (
            np.concatenate([x[: len(own)] for x, own in zip(inputs[start:], images, strict=False)])
            for start in (0, len(counts))
        )
        best = np.argsort(-scores.ravel(), kind="stable")[: self.post_nms_top_n]
        image = np.concatenate(images)[best]
        result = np.zeros((self.post_nms_top_n, 4), rois.dtype)
        result[: len(best)] = rois[best[np.argsort(image, kind="stable")]]
        return [result, np.bincount(image, minlength=counts.shape[1]).astype(INT32)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return Program.of("fpn/proposals.cu", T=inputs[0].dtype)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [4 * sum(x.shape[0] for x in inputs[: len(inputs) // 2]), 4 * self.post_nms_top_n]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        count = len(inputs) // 2
        starts = (0, *itertools.accumulate(x.shape[0] for x in inputs[:count]))
        tables = (array(part, MOST_LEVELS) for part in (inputs[:count], inputs[count:-1]))
        given = struct(*tables, array(starts, MOST_LEVELS + 1, 0))
        gpu.zero(outputs[0].pointer, outputs[0].nbytes)
        sizes = starts[-1], outputs[1].size, self.post_nms_top_n
        gpu("collect", 1, 1024, given, inputs[-1], *outputs, *scratch, *sizes)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        counts = np.array([[989, 700], [0, 111], [19, 0]], INT32)
        for limit, dtype in ((1200, "float16"), (3000, "float32")):
            rois = [levels.varied_boxes(random, rows + 5) for rows in counts.sum(1)]
            scores = [random.random((len(boxes), 1)) for boxes in rois]
            yield cls(limit), [*(x.astype(dtype) for x in rois + scores), counts]
