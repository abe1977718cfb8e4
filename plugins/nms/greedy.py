"""What both interfaces share: the reference for greedy.cuh, and how its kernels are launched."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.spec import Tensor
from trtbuild.shapes.feeds import Array

if TYPE_CHECKING:
    from trtbuild.plugins.launch import Launcher

_LISTED_BY_A_BLOCK = 2048


def in_order(boxes: Array) -> Array:
    corners = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(*corners), np.maximum(*corners)], -1)


def from_centre(boxes: Array) -> Array:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def overlap(box: Array, others: Array) -> Array:
    """IoU of boxes whose corners are in order."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    with np.errstate(all="ignore"):
        shared = sides.prod(-1)
        either = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - shared
        return np.where((sides[:, 0] > 0) & (shared > 0) & (either > 0), shared / either, 0)


def suppress(boxes: Array, scores: Array, labels: Array, threshold: float, limit: int) -> list[int]:
    """The positions of the boxes that stay, best first."""
    kept: list[int] = []
    open_ = np.argsort(-scores, kind="stable")
    while len(open_) and len(kept) < limit:
        best, rest = open_[0], open_[1:]
        kept.append(best)
        beaten = overlap(boxes[best], boxes[rest]) > np.float32(threshold)
        open_ = rest[~(beaten & (labels[rest] == labels[best]))]
    return kept


def crowd(random: np.random.Generator, *shape: int) -> Array:
    """Boxes for examples, many of which overlap."""
    corner = random.random((*shape, 2), np.float32) * 100
    return np.concatenate([corner, corner + random.random((*shape, 2), np.float32) * 40], -1)


def threads(lists: int) -> int:
    """With many lists, small blocks all run at once."""
    return 1024 if lists <= 200 else 256


def program(source: str, lists: int, **types: Any) -> Program:
    # A fused multiply-add would round overlaps otherwise than ONNX Runtime does.
    return Program.of(source, "--fmad=false", THREADS=threads(lists), **types)


def workspace(lists: int, length: int, room: int) -> list[int]:
    """Candidates, their counts, and the boxes and indices that are kept."""
    return [4 * lists * length, 4 * lists, 16 * lists * room, 4 * lists * room]


def threshold_pass(
    gpu: Launcher, scores: Tensor, lists: int, scratch: list[int], *test: Any
) -> int | None:
    """Returns where the counts are. A short list is left to the block that will suppress it."""
    candidates, counts, length = scratch[0], scratch[1], scores.size // max(lists, 1)
    if length <= 40 * threads(lists):
        return None
    parts = -(-length // _LISTED_BY_A_BLOCK)
    gpu.zero(counts, 4 * lists)
    gpu("list", lists * parts, 256, scores, length, parts, candidates, counts, *test)
    return counts
