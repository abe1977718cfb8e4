"""What both interfaces share: the reference for greedy.cuh, and how its kernels are launched."""

from __future__ import annotations

from typing import Any

import numpy as np

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.shapes.feeds import Array

_LISTED_BY_A_BLOCK = 2048
_LONGEST_HEAD = 6144
_FEW_LISTS = 16
"""With no more lists than this, and many boxes to keep of each, head.cuh pays."""


def in_order(boxes: Array) -> Array:
    corners = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(*corners), np.maximum(*corners)], -1)


def from_centre(boxes: Array) -> Array:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def overlap(box: Array, others: Array) -> Array:
    """Return the IoU of boxes whose corners are in order."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    with np.errstate(all="ignore"):
        shared = sides.prod(-1)
        either = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - shared
        return np.where((sides[:, 0] > 0) & (shared > 0) & (either > 0), shared / either, 0)


def suppress(boxes: Array, scores: Array, labels: Array, threshold: float, limit: int) -> list[int]:
    """Return the positions of the boxes that stay, best first."""
    kept: list[int] = []
    open_ = np.argsort(-scores, kind="stable")
    while len(open_) and len(kept) < limit:
        best, rest = open_[0], open_[1:]
        kept.append(best)
        beaten = overlap(boxes[best], boxes[rest]) > np.float32(threshold)
        open_ = rest[~(beaten & (labels[rest] == labels[best]))]
    return kept


def crowd(random: np.random.Generator, *shape: int) -> Array:
    """Return boxes for examples, many of which overlap."""
    corner = random.random((*shape, 2), np.float32) * 100
    return np.concatenate([corner, corner + random.random((*shape, 2), np.float32) * 40], -1)


def threads(lists: int) -> int:
    """Return the block size. With many lists, small blocks all run at once."""
    return 1024 if lists <= 200 else 256


def program(source: str, lists: int, **types: Any) -> Program:
    # A fused multiply-add would round overlaps otherwise than ONNX Runtime does.
    return Program.of(source, "--fmad=false", THREADS=threads(lists), **types)


def _head(length: int, room: int) -> int:
    return min(-(-length // 1024) * 1024, _LONGEST_HEAD) if room > 128 and length > 512 else 0


def workspace(lists: int, length: int, room: int) -> list[int]:
    """Return the sizes of the buffers of `Work`, in order."""
    head = _head(length, room)
    boxes = min(lists, _FEW_LISTS) * head
    pairs = boxes * head
    kept = 16 * lists * room, 4 * lists * room, 4 * lists
    return [4 * lists * length, 4 * lists, *kept, 16 * boxes, 4 * boxes, pairs // 8, pairs // 256]


def launch(
    gpu: Launcher, given: Any, lists: int, length: int, room: int, scratch: list[int]
) -> None:
    """Launch suppression on `given`, which is the source's own `Lists`."""
    head = _head(length, room) if lists <= _FEW_LISTS else 0
    is_listed = bool(head) or length > 40 * threads(lists)
    work = struct(*scratch, length, room, head, is_listed)
    if is_listed:
        parts = -(-length // _LISTED_BY_A_BLOCK)
        gpu.zero(scratch[1], 4 * lists)
        gpu("list", lists * parts, 256, given, work, parts)
    gpu("rank_head", (lists, head // 1024), 1024, given, work)
    gpu("find_rivals", (head // 32, head // 1024, lists), 1024, given, work)
    gpu("choose", lists, threads(lists), given, work)
