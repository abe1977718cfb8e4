"""How the threads of a block share rows."""

from __future__ import annotations

import math
from typing import NamedTuple

MOST_HELD = 32
"""The most elements of a row that a thread holds."""
MAX_WIDTH = 1024 * MOST_HELD


class Tiling(NamedTuple):
    pack: int
    """The elements in one access."""
    lanes: int
    """The threads that hold a row: a power of two, or whole warps."""
    threads: int

    def held(self, width: int) -> int:
        return -(-width // (self.pack * self.lanes)) * self.pack


def tiling_for(width: int) -> Tiling:
    """Return the fewest threads that hold 24 elements each, or in the longest rows a few more."""
    pack = math.gcd(width, 8)
    lanes = min(-(-width // 24), max(-(-width // MOST_HELD), 512))
    lanes = 1 << (lanes - 1).bit_length() if lanes <= 32 else -(-lanes // 32) * 32
    return Tiling(pack, lanes, lanes * max(128 // lanes, 1))
