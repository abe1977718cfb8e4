"""The tiles with which Linear's kernels can do a problem, and an estimate of each one's time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES

MOST_PARTS = 256
"""The blocks among which mma.sync's split-K may share out a problem."""
_REGISTERS = {1: (192, 144), 2: (192, 72), 3: (96,)}
"""By warpgroups, those that a thread can spare with one block and with two on a multiprocessor."""


class Sizes(NamedTuple):
    rows: int
    columns: int
    """Of the packed weights, so both halves of a gated pair count."""
    depth: int


class Epilogue(NamedTuple):
    piece: int
    """The columns of sums that make 32 of the result."""
    residual_bytes: int
    """Of each element, which waits in registers beside its sum."""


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

    def registers(self, epilogue: Epilogue) -> int:
        """Return how many hold a thread's part of the tile."""
        return self.blocks * self.columns * (4 + epilogue.residual_bytes) // 8

    def most_crowd(self, epilogue: Epilogue) -> int:
        """Return how many blocks have room in a multiprocessor's registers."""
        return sum(self.registers(epilogue) <= most for most in _REGISTERS[self.groups])

    def threads(self, epilogue: Epilogue) -> int:
        is_large = self.groups == 2 and self.registers(epilogue) > 144
        return 128 * self.groups + (128 if is_large else 32)

    def tiles(self, sizes: Sizes) -> int:
        return up(sizes.rows, self.rows * self.pair) * self.pair * up(sizes.columns, self.columns)

    def steps(self, sizes: Sizes) -> int:
        return up(up(sizes.depth, 64), self.split_k)

    def inbox_bytes(self, piece: int) -> int:
        """Return the room for the sums that split-K's other blocks send."""
        return (self.split_k - 1) * up(self.columns // piece, self.split_k) * piece * 4 * self.rows

    def room(self, piece: int) -> int:
        """Return how many stages fit."""
        spare = HOPPER_SHARED_BYTES // self.crowd - 2048 - self.inbox_bytes(piece)
        return min(spare // self.stage_bytes, 12)

    def stages(self, sizes: Sizes, processors: int, piece: int) -> int:
        wanted = self.steps(sizes) * up(self.tiles(sizes), processors * self.crowd)
        return min(max(wanted, 2), self.room(piece))

    def shared_bytes(self, stages: int, piece: int) -> int:
        return 1024 + stages * self.stage_bytes + self.inbox_bytes(piece)


def up(size: int, step: int) -> int:
    return -(-size // step)


_SHAPES = (
    *((1, 1, 1, columns) for columns in range(32, 257, 32)),
    *((3, 1, 1, columns) for columns in (64, 96, 128)),
    *((2, 1, 1, columns) for columns in range(32, 257, 32)),
    *((2, 2, 1, columns) for columns in (96, 128, 160, 192)),
    *((2, 1, 2, columns) for columns in (96, 128, 192, 256)),
    *((2, 2, 2, columns) for columns in (64, 96, 128, 160, 192)),
)


def tilings(sizes: Sizes, processors: int, epilogue: Epilogue) -> Iterator[Tiling]:
    """Yield those that can work."""
    piece = epilogue.piece
    for shape, split_k, pair, crowd in itertools.product(_SHAPES, (1, 2, 3, 4), (1, 2), (1, 2)):
        it = Tiling(*shape, split_k, pair, crowd)
        tiles = it.tiles(sizes)
        if it.room(piece) < 3 or it.columns % piece or it.columns >= sizes.columns + piece:
            continue
        if it.rows * pair >= 2 * max(sizes.rows, 64) or crowd > it.most_crowd(epilogue):
            continue
        if it.teams > 1 and tiles <= processors:
            continue
        is_plain = it.blocks == it.teams == pair == 1 and it.steps(sizes) >= 2
        if split_k > 1 and not (is_plain and tiles * split_k <= processors * crowd):
            continue
        yield it


def _slowest(*times: float) -> float:
    """Return the time of work that overlaps, which is a little more than the longest."""
    return float(sum(time**4 for time in times) ** 0.25)


def microseconds(it: Tiling, sizes: Sizes, processors: int) -> float:
    """Return an estimate, fitted to `benchmarks.linear --sweep` on an H100."""
    blocks, area = it.tiles(sizes) * it.split_k, it.rows * it.columns
    rounds, busy = up(blocks, processors), min(blocks, processors)
    step = _slowest(
        area * 1.8e-5,  # The tensor cores.
        it.stage_bytes * 6.6e-6,  # One multiprocessor's loads.
        busy * 128 * (it.rows + it.columns / it.pair**0.6) * 0.82e-7,  # L2.
        0.8 / (it.room(32) * min(it.crowd, rounds)),  # Its latency.
    )
    in_flight = min(blocks, processors * it.crowd) * it.room(32) * it.columns
    from_dram = 2 * sizes.columns * sizes.depth / 3.3e6 * (1 + 17000 / in_flight)
    loop = _slowest(rounds * it.steps(sizes) * step, from_dram) + 0.39 * (rounds - 1)
    if it.split_k > 2 and blocks > 0.9 * processors:  # So many clusters do not all find a place.
        loop *= 1.16
    exposed = 1 + (rounds - 1) * (0.5 if it.teams * it.crowd > 1 else 1)
    epilogue = area * 6.3e-5 / it.split_k * exposed
    cluster = 0.48 * (it.pair > 1) + (0.12 + area * 1.1e-4) * (it.split_k > 1)
    # With half of the shared memory free, the next kernel starts while this one runs.
    is_alone = 2 * it.shared_bytes(it.stages(sizes, processors, 32), 32) > HOPPER_SHARED_BYTES
    return 1.1 + loop + epilogue + cluster + 0.85 * is_alone
