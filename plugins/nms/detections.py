from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.nms import greedy
from trtbuild.plugins.spec import FLOATS, INT32, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array


def _just_below(number: float) -> float:
    """Return the float that a value must be above, to be at least `number`."""
    return float(np.nextafter(np.float32(number), np.float32(-np.inf)))


@dataclass(frozen=True)
class Detections(Operator):
    """EfficientNMS_TRT, whose results are best first, and padded with zeros."""

    score_threshold: float = 0.0
    iou_threshold: float = 0.5
    max_output_boxes: int = 100
    background_class: int = -1
    score_activation: bool = False
    class_agnostic: bool = False
    box_coding: int = 0
    """0 for corners, 1 for centre and size. The boxes that come out are corners."""

    family = "nms"
    stands_in_for = "EfficientNMS_TRT"
    output_count = 4

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        alike = len(set(dtypes)) == 1 and dtypes[0].name in FLOATS
        self.require(alike and len(dtypes) in (2, 3), "two or three inputs, all float32 or float16")
        return [INT32, dtypes[0], dtypes[0], INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        boxes, scores, *anchors = shapes
        limit = self.max_output_boxes
        self.require(limit > 0 and self.box_coding in (0, 1), "max_output_boxes and box_coding")
        self.require(len(scores) >= 3 and all(n == 1 for n in scores[3:]), "scores [B,N,C]")
        batch, length, classes = scores[:3]
        wanted = [(batch, length, *middle, 4) for middle in ((), (1,), (classes,))]
        self.require(_is_any(boxes, wanted), "boxes [B,N,4] or [B,N,C,4], to go with its scores")
        wanted = [(images, length, 4) for images in (1, batch)]
        self.require(all(_is_any(shape, wanted) for shape in anchors), "anchors [1 or B,N,4]")
        return [(batch, 1), (batch, limit, 4), (batch, limit), (batch, limit)]

    def _thresholds(self) -> tuple[float, float]:
        """Return the bounds to be above, for the scores as they come and for overlap."""
        score = self.score_threshold
        if self.score_activation:
            edge = -math.inf if score <= 0 else math.inf
            score = math.log(score / (1 - score)) if 0 < score < 1 else edge
        return _just_below(score), _just_below(self.iou_threshold)

    def _corners(self, boxes: Array, anchors: Array | None = None) -> Array:
        if anchors is not None and self.box_coding:
            centres = boxes[..., :2] * anchors[..., 2:] + anchors[..., :2]
            boxes = np.concatenate([centres, anchors[..., 2:] * np.exp(boxes[..., 2:])], -1)
        elif anchors is not None:
            boxes = greedy.in_order(boxes) + greedy.in_order(anchors)
        return greedy.from_centre(boxes) if self.box_coding else boxes

    def reference(self, *inputs: Array) -> list[Array]:
        upcast = [array.astype(np.float32) for array in inputs]
        scores: Array = upcast[1].reshape(upcast[1].shape[:3])
        spread = [x if x.ndim == 4 else x[:, :, None] for x in (upcast[0], *upcast[2:])]
        boxes = np.broadcast_to(self._corners(*spread), (*scores.shape, 4))
        (threshold, iou), limit = self._thresholds(), self.max_output_boxes
        dtypes = self.output_types([array.dtype for array in inputs])
        shapes = self.output_shapes([array.shape for array in inputs], [])
        results = [np.zeros(np.array(s), t) for s, t in zip(shapes, dtypes, strict=True)]
        foreground = np.arange(scores.shape[2]) != self.background_class
        for image in range(len(inputs[1])):
            at: tuple[Array, ...] = np.nonzero((scores[image] > threshold) & foreground)
            own, values, labels = boxes[image][at], scores[image][at], at[1]
            groups = labels * (not self.class_agnostic)
            kept = greedy.suppress(greedy.in_order(own), values, groups, iou, limit)
            if self.score_activation:
                values = np.exp(-np.logaddexp(0, -values))
            results[0][image] = len(kept)
            for result, column in zip(results[1:], (own, values, labels), strict=True):
                result[image, : len(kept)] = column[kept]
        return results

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return greedy.program("nms/detections.cu", inputs[1].shape[0], T=inputs[0].dtype)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        batch, length, classes = inputs[1].shape[:3]
        return greedy.workspace(batch, length * classes, self.max_output_boxes)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        boxes, scores, anchors = (*inputs, None)[:3]
        assert boxes and scores
        (batch, length, classes), (threshold, iou) = scores.shape[:3], self._thresholds()
        given = struct(
            boxes, scores, anchors, *outputs, threshold, iou, length, classes,
            self.background_class, self.max_output_boxes, boxes.size > 4 * batch * length,
            bool(anchors and anchors.shape[0] > 1), self.box_coding, self.class_agnostic,
            self.score_activation,
        )  # fmt: skip
        greedy.launch(gpu, given, batch, length * classes, self.max_output_boxes, scratch)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        scores = random.random((2, 989, 50), np.float32)
        boxes, anchors = greedy.crowd(random, 2, 989), greedy.crowd(random, 1, 989)
        yield cls(0.9, 0.25, 300, background_class=3), [boxes, scores]
        yield cls(0.99, 0.0, 70), [greedy.crowd(random, 2, 989, 50), scores]
        yield cls(0.5, 0.5, 50, class_agnostic=True), [boxes, scores[..., :2], boxes[::-1]]
        centred = cls(0.7, 0.5, 200, score_activation=True, box_coding=1)
        yield centred, [boxes / 200, scores[..., :1], anchors]
        many = [greedy.crowd(random, 201, 19), random.random((201, 19, 3))]
        yield cls(0.25, 0.25, 10), [array.astype(np.float16) for array in many]


def _is_any(shape: Dims, wanted: Sequence[Dims]) -> bool:
    return any(len(shape) == len(one) and all(map(may_equal, shape, one)) for one in wanted)
