"""The patches that the blocks of narrow.cu can take. Filters are [K, R, S, C]."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from trtbuild.plugins.compiler import Device
from trtbuild.plugins.conv.window import Windowed, up
from trtbuild.shapes.ranges import Shape

WIDTHS = (1, 2, 4, 8, 16)
_MOST_SHARED = 63 << 10
_MOST_ROWS = 31
"""Of a window, as each has registers of its own."""


class Patch(NamedTuple):
    packs: int
    across: int
    down: int
    threads: int
    shared: int


def suits(filters: Sequence[int], groups: int) -> bool:
    count, r, _, width = filters
    return width in WIDTHS and count == groups * width and count % 8 == 0 and r <= _MOST_ROWS


def rows_of(filters: Sequence[int]) -> int:
    """Return the height of a strip. A high window repays more use of each row that is loaded."""
    return 7 if filters[1] > 5 else 4


@functools.lru_cache(1024)
def patches(conv: Windowed, filters: Shape, out: Shape, rows: int, device: Device) -> list[Patch]:
    """Return those that fit in shared memory, in the order of a rough estimate of their cycles."""
    (count, r, s, width), (batch, high, wide) = filters, (max(size, 1) for size in out[:3])
    chunks, found = up(width, 8), dict[Patch, float]()
    for packs, across, down in itertools.product(
        {chunks * _even(count // 8 // chunks, up(most, chunks)) for most in (1, 2, 4, 8)},
        {_even(wide, most) for most in (8, 16, 32)},
        {_even(up(high, rows), most) for most in (1, 2, 4, 8, 16, 32)},
    ):
        columns = (across - 1) * conv.strides[1] + (s - 1) * conv.dilations[1] + 1
        loaded = columns * ((down * rows - 1) * conv.strides[0] + (r - 1) * conv.dilations[0] + 1)
        pixels = loaded + across * down * rows
        shared = 16 * (packs * (1 + r * s * width) + pixels * (packs | 1))
        if shared > _MOST_SHARED:
            continue
        items = packs * up(across * down, 16)
        blocks = batch * up(count, 8 * packs) * up(wide, across) * up(high, down * rows)
        threads, each = 128 if items <= 4 else 256, up(blocks, device.processors)
        moving = pixels * (packs + 1) / 2.5
        item = rows * (2.2 * r * s * chunks + 30) + 100
        waves = up(each, min((200 << 10) // shared, 1024 // threads))
        latency = 1200 + 2 * item * up(32 * items, threads)
        cycles = each * (moving + items * item / 4 + 100) + waves * latency
        found[Patch(packs, across, down, threads, shared)] = cycles
    return sorted(found, key=found.__getitem__)


def _even(size: int, most: int) -> int:
    """Return the least step that covers `size` in as few steps as `most` does."""
    return up(size, up(size, most))
