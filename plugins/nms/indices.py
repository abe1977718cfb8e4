from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.nms import greedy
from trtbuild.plugins.spec import (
    FLOATS,
    INT32,
    INT64,
    Dims,
    DType,
    Operator,
    Tensors,
    may_equal,
)
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import LARGEST_DIM, minimum


@dataclass(frozen=True)
class Nms(Operator):
    """ONNX's NonMaxSuppression: its five inputs to (indices [K,3], K).

    A score threshold of NaN stands for none.
    """

    center_point_box: bool = False
    room: int = LARGEST_DIM
    """At most this many are kept of each class, whatever the third input says."""
    padded: bool = False
    """Give rows of zeros after the first K, so that nobody has to wait for K."""

    family = "nms"
    output_count = 2

    @property
    def counted(self) -> Mapping[int, int]:
        return {} if self.padded else {0: 1}

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        names = [dtype.name for dtype in dtypes]
        self.require(set(names[:2]) <= set(FLOATS), "float32 or float16 boxes and scores")
        self.require(names[2:] == ["int64", *["float32"] * 2], "a limit and two float32 thresholds")
        return [INT64, INT32]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        self.require(len(shapes[0]) == len(shapes[1]) == 3, "boxes [B,N,4] and scores [B,C,N]")
        batch, classes, length = shapes[1]
        agree = all(map(may_equal, shapes[0], (batch, length, 4)))
        self.require(agree and self.room >= 0, "boxes [B,N,4] and scores [B,C,N]")
        return [(batch * classes * minimum(length, self.room), 3), ()]

    def reference(self, *inputs: Array) -> list[Array]:
        boxes, scores = (array.astype(np.float32) for array in inputs[:2])
        limit, iou, threshold = (array.item() for array in inputs[2:])
        boxes = greedy.from_centre(boxes) if self.center_point_box else greedy.in_order(boxes)
        rows = []
        for image, label in np.ndindex(scores.shape[:2]):
            own = scores[image, label]
            (at,) = np.nonzero((own > threshold) | np.isnan(threshold))
            kept = greedy.suppress(boxes[image, at], own[at], 0 * at, iou, min(limit, self.room))
            rows += [(image, label, at[position]) for position in kept]
        count = np.array(len(rows), INT32)
        if self.padded:
            capacity = scores[..., : self.room].size
            rows += [(0, 0, 0)] * (capacity - len(rows))
        return [np.array(rows, INT64).reshape(-1, 3), count]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        boxes, scores = inputs[:2]
        lists = scores.shape[0] * scores.shape[1]
        return greedy.program("nms/indices.cu", lists, BOX=boxes.dtype, SCORE=scores.dtype)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        batch, classes, length = inputs[1].shape
        return greedy.workspace(batch * classes, length, min(length, self.room))

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        batch, classes, length = inputs[1].shape
        lists, room = batch * classes, min(length, self.room)
        if not lists * room:
            return gpu.zero(outputs[1].pointer, 4)
        given = struct(*inputs, classes, length, self.center_point_box)
        greedy.launch(gpu, given, lists, length, room, scratch)
        return gpu("pack", lists, 256, *scratch[3:5], *outputs, classes, room, self.padded)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, dtype, (batch, classes, length), threshold in (
            (cls(), "float32", (2, 3, 989), 0.3),
            (cls(room=50, padded=True), "float32", (1, 1, 50001), np.nan),
            (cls(center_point_box=True, padded=True), "float16", (3, 70, 111), 0.5),
        ):
            boxes = greedy.crowd(random, batch, length).astype(dtype)
            scores = random.random((batch, classes, length)).astype(dtype)
            thresholds = np.array([[0.4], [threshold]], np.float32)
            yield operator, [boxes, scores, np.array([300], INT64), *thresholds]
