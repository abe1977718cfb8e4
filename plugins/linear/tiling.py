"""The tiles with which Linear's kernels can do a problem, and an estimate of each one's time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES

MOST_PARTS = 256
"""The blocks among which mma.sync's split-K may share out a problem."""


class Sizes(NamedTuple):
    rows: int
    columns: int
    """Of the packed weights, so both halves of a gated pair count."""
    depth: int


class Tiling(NamedTuple):
    """How hopper.cu does a problem. Its head explains the names."""

    groups: int
    blocks: int
    teams: int
    columns: int
    split_k: int
    pair: int
    crowd: int
    """Blocks on one multiprocessor."""

    @property
    def rows(self) -> int:
        return 64 * self.blocks * self.groups // self.teams

    @property
    def stage_bytes(self) -> int:
        return 128 * (self.rows + self.columns)

    @property
    def threads(self) -> int:
        return 128 * self.groups + (128 if self.blocks * self.columns > 256 else 32)

    def tiles(self, sizes: Sizes) -> int:
        return up(sizes.rows, self.rows * self.pair) * self.pair * up(sizes.columns, self.columns)

    def steps(self, sizes: Sizes) -> int:
        return up(up(sizes.depth, 64), self.split_k)

    def stages(self, sizes: Sizes, processors: int) -> int:
        wanted = self.steps(sizes) * up(self.tiles(sizes), processors * self.crowd)
        room = (HOPPER_SHARED_BYTES // self.crowd - 2048) // self.stage_bytes
        return min(max(wanted, 2), room, 12)

    def shared_bytes(self, stages: int) -> int:
        partial_sums = 4 * self.rows * self.columns * (self.split_k > 1)
        return 1024 + max(stages * self.stage_bytes, partial_sums)


def up(size: int, step: int) -> int:
    return -(-size // step)


_SHAPES = (
    *((1, 1, 1, columns) for columns in (32, 64, 96, 128, 192)),
    *((2, 1, 1, columns) for columns in range(32, 257, 32)),
    *((2, 2, 1, columns) for columns in (96, 128, 160, 192)),
    *((2, 1, 2, columns) for columns in (96, 128, 192, 256)),
    *((2, 2, 2, columns) for columns in (64, 96, 128, 160, 192)),
)


def tilings(sizes: Sizes, processors: int, piece: int) -> Iterator[Tiling]:
    """Yield those that can work. `piece` is the least width of a tile."""
    for shape, split_k, pair, crowd in itertools.product(_SHAPES, (1, 2, 3, 4, 8), (1, 2), (1, 2)):
        it = Tiling(*shape, split_k, pair, crowd)
        tiles, is_small = it.tiles(sizes), it.groups * it.blocks * it.columns <= 256
        if it.columns % piece or it.columns >= sizes.columns + piece:
            continue
        if it.rows * pair >= 2 * max(sizes.rows, 64) or (crowd > 1 and not is_small):
            continue
        if it.teams > 1 and tiles <= processors:
            continue
        is_plain = it.blocks == it.teams == pair == 1 and it.steps(sizes) >= 2
        if split_k > 1 and not (is_plain and tiles * split_k <= processors * crowd):
            continue
        yield it


def microseconds(it: Tiling, sizes: Sizes, processors: int) -> float:
    """Return an estimate for an H100, where the weights come from DRAM."""
    rounds = up(it.tiles(sizes) * it.split_k, processors)
    loaded = 128 * (it.rows + it.columns / it.pair)
    step = max(it.rows * it.columns / 32, loaded / 48, it.stage_bytes / 64)
    epilogue = it.rows * it.columns / 24
    ends = (1 if it.teams * it.crowd > 1 else rounds) * (500 + epilogue) + 1500 * (it.split_k > 1)
    return (2500 + rounds * it.steps(sizes) * step + ends + 300 * (it.pair > 1)) / 1750
