"""The tiles with which hopper.cu can do a problem, and an estimate of each one's time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES

_TIMED = 4


def up(size: int, step: int) -> int:
    return -(-size // step)


class Sizes(NamedTuple):
    rows: int
    columns: int
    """Of the weights, so both halves of a gated pair count."""
    channels: int
    taps: int
    gated: bool
    staged: int
    """Bytes of shared memory that the epilogue needs for each result."""
    promotes: bool
    """Whether each thread needs a second set of sums."""

    @property
    def depth(self) -> int:
        """Of a step."""
        return 32 if self.channels <= 32 else 64 if up(self.channels, 64) in (1, 3) else 128

    @property
    def steps(self) -> int:
        return self.taps * up(self.channels, self.depth)


class Tiling(NamedTuple):
    """The head of hopper.cu explains the names."""

    groups: int
    blocks: int
    teams: int
    columns: int
    crowd: int
    """Blocks on one multiprocessor."""

    @property
    def rows(self) -> int:
        return 64 * self.blocks * self.groups // self.teams

    def registers(self, sizes: Sizes) -> int:
        """Return those that a block's sums take, for each thread of a warpgroup."""
        return self.groups * self.blocks * self.columns // 2 << sizes.promotes

    def threads(self, sizes: Sizes) -> int:
        return 128 * self.groups + (128 if self.registers(sizes) > 192 else 32)

    def tiles(self, sizes: Sizes) -> int:
        return up(sizes.rows, self.rows) * up(sizes.columns, self.columns)

    def shared_bytes(self, sizes: Sizes, stages: int) -> int:
        results = 64 * self.groups * self.blocks * (self.columns >> sizes.gated)
        return 1024 + stages * sizes.depth * (self.rows + self.columns) + results * sizes.staged

    def stages(self, sizes: Sizes, processors: int) -> int:
        wanted = sizes.steps * up(self.tiles(sizes), processors * self.crowd)
        static = 12 * self.groups * self.columns + 512 + 512 * (self.crowd > 1)
        room = HOPPER_SHARED_BYTES // self.crowd - static - self.shared_bytes(sizes, 0)
        return min(max(wanted, 2), room // (sizes.depth * (self.rows + self.columns)), 12)


_SHAPES = (
    *((1, 1, 1, columns) for columns in (64, 128)),
    *((2, 1, teams, columns) for teams in (1, 2) for columns in (64, 128, 192, 256)),
    *((2, 2, teams, columns) for teams in (1, 2) for columns in (64, 128)),
    (2, 2, 2, 192),
    *((3, 1, 1, columns) for columns in (128, 192)),
)


def tilings(sizes: Sizes, processors: int) -> Iterator[Tiling]:
    """Yield those that can work."""
    for shape, crowd in itertools.product(_SHAPES, (1, 2)):
        it = Tiling(*shape, crowd)
        is_small = it.registers(sizes) <= 128
        if it.columns >= sizes.columns + 64 or (crowd > 1 and not is_small):
            continue
        if it.rows >= 2 * max(sizes.rows, 64):
            continue
        if sizes.promotes and (it.blocks > 1 or it.groups > 2 or it.columns > 192):
            continue
        if it.teams > 1 and it.tiles(sizes) <= processors * crowd:
            continue
        if it.stages(sizes, processors) >= 2:
            yield it


def microseconds(it: Tiling, sizes: Sizes, processors: int) -> float:
    """Return an estimate, fitted to an H100's times for BERT's, ViT's and ResNet-50's layers."""
    rounds, results = up(it.tiles(sizes), processors), it.rows * it.columns
    together = min(it.crowd, rounds)
    busy = sizes.depth * max(results / 4096, (it.rows + it.columns) / 61)
    latency = 1200 / (it.stages(sizes, processors) - 1) / together
    loop, waits = sizes.steps * (max(busy, latency) + 20 / together), 930
    overlapped = rounds * (loop + waits) / min(it.teams * it.crowd, rounds)
    return (5500 + max(rounds * loop + waits, overlapped) + rounds * results / 10) / 1750


@functools.lru_cache(1024)
def best(sizes: Sizes, processors: int) -> list[Tiling]:
    """Return the few that are worth timing, the likeliest first."""
    found = sorted(tilings(sizes, processors), key=lambda it: microseconds(it, sizes, processors))
    return found[:_TIMED]
