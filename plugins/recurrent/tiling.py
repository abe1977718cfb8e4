"""How a layer's units, sequences and weights are shared out among blocks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES, Device, Program
from trtbuild.plugins.traced import usual

_STAGES = 4
_LEAST_SHARED_BYTES = 99 << 10
"""What a block may have on any GPU from sm_80 on."""
_MOST_WARPS, _SPREAD_WARPS = 16, 8
LEAST_SPREAD = 129
"""Fewer units fit in one block on any GPU."""
_WHOLE_H100 = 132
"""With so many multiprocessors, some GPC has the 16 that the largest cluster needs."""


class Work(NamedTuple):
    hidden: int
    batch: int
    directions: int
    exchanges: int
    """How often in a step the warps wait for each other."""


@dataclass(frozen=True)
class Tiling:
    """One way to run resident.cu."""

    hidden: int
    cluster: int
    cells: int
    """For each lane. A cluster has four times as many sequences."""
    room: int
    """The bytes of shared memory that a block may have."""

    @property
    def warps(self) -> int:
        return -(-self.hidden // (8 * self.cluster))

    @property
    def _chunks(self) -> int:
        return -(-self.hidden // 32)

    @property
    def _held(self) -> int:
        """A chunk takes 16 of a thread's registers, and all else about 64."""
        registers = min(512 // -(-self.warps // 4), 256)
        most = (registers - 64 - 8 * (self.cells - 1)) // 16
        in_flight = 2 * (most + self._may_share < self._chunks)
        return min(most - in_flight, self._chunks)

    def _bytes(self, chunks: int) -> int:
        lines = -(-self.cluster * self.warps * self.cells // 8)
        inputs = _STAGES * self.cells * self.warps * 256
        return 1024 * lines + 256 + inputs + 2048 * self.warps * chunks

    @property
    def _may_share(self) -> int:
        return (self.room - self._bytes(0)) // (2048 * self.warps)

    @property
    def _shared(self) -> int:
        return min(self._may_share, self._chunks - self._held)

    def nanoseconds(self, work: Work, processors: int) -> int:
        """Return an estimate of one step of all the sequences, which is fitted to an H100."""
        products = 19 * self._chunks * -(-self.warps // 4)
        streamed = self._chunks - self._held - self._shared
        loads = self.warps * (5 * self._shared + 26 * streamed)
        waits = 85 + 50 * work.exchanges if self.cluster == 1 else 220 * work.exchanges
        clusters = work.directions * -(-work.batch // (4 * self.cells))
        usable = processors if self.cluster <= 2 else processors * 7 // 8  # A cluster has one GPC.
        waves = -(-clusters // max(usable // self.cluster, 1))
        return waves * (products + loads + waits + (self.cells - 1) * self.hidden)

    def program(self, **constants: Any) -> Program:
        return Program.of(
            "recurrent/resident.cu",
            oldest=80 if self.cluster == 1 else 90,
            CLUSTER=self.cluster,
            WARPS=self.warps,
            CELLS=self.cells,
            HELD=self._held,
            SHARED=self._shared,
            STAGES=_STAGES,
            **constants,
        ).launched(shared=self._bytes(self._shared))


@dataclass(frozen=True)
class Spread:
    """One way to run spread.cu, whose head explains the names."""

    hidden: int
    octets: int
    tiles: int
    room: int

    @property
    def blocks(self) -> int:
        """Of one direction."""
        return -(-self.hidden // (8 * self.octets))

    @property
    def _chunks(self) -> int:
        return -(-self.hidden // (32 * _SPREAD_WARPS))

    @property
    def _held(self) -> int:
        spare = 190 - self.tiles * (8 * self.octets + 4 * self._chunks)
        return min(spare // 16, self._chunks * self.octets)

    @property
    def _bytes(self) -> int:
        shared = self._chunks * self.octets - self._held
        return 64 + 2048 * _SPREAD_WARPS * (self.octets * self.tiles + shared)

    @property
    def fits(self) -> bool:
        has_cells = self.octets * self.tiles <= _SPREAD_WARPS
        return has_cells and self._held > 0 and self._bytes <= self.room

    def nanoseconds(self, work: Work, processors: int) -> int:
        """Return an estimate of one step of all the sequences, which is fitted to an H100."""
        products = 30 * self._chunks * self.octets * self.tiles
        loads = self.hidden * min(max(work.batch, 8), 8 * self.tiles) // 18
        waits = 750 + 450 * (work.batch * self.octets == 1)  # Two blocks then write one sector.
        return -(-work.batch // (8 * self.tiles)) * (products + (waits + loads) * work.exchanges)

    def program(self, **constants: Any) -> Program:
        constants |= {"WARPS": _SPREAD_WARPS, "OCTETS": self.octets, "TILES": self.tiles}
        made = Program.of("recurrent/spread.cu", oldest=80, HELD=self._held, **constants)
        return made.launched(shared=self._bytes, blocks=self.blocks)


def _spreads(work: Work, device: Device, room: int) -> list[Spread]:
    """Return those with the most blocks that are all resident at once, and with the next fewer."""
    if work.hidden < LEAST_SPREAD or device.architecture < 80:
        return []
    sizes = (Spread(work.hidden, octets, 1, room) for octets in (1, 2, 3, 4))
    resident = (it for it in sizes if it.fits and device.processors >= it.blocks * work.directions)
    found = (
        replace(it, tiles=tiles)
        for it in itertools.islice(resident, 2)
        for tiles in (1, 2, 4)
        if tiles == 1 or 4 * tiles < work.batch
    )
    return [it for it in found if it.fits]


def tilings(work: Work, device: Device) -> list[Tiling | Spread]:
    """Return those that `device` can run, the likeliest to be fastest first."""
    clusters = [1, 2, 4, 8] if device.architecture >= 90 else [1] * (device.architecture >= 80)
    room = _LEAST_SHARED_BYTES
    if device.architecture == 90:
        room = HOPPER_SHARED_BYTES
        clusters += [16] * (work.hidden > 384 and device.processors >= _WHOLE_H100)
    found = [Tiling(work.hidden, size, cells, room) for size in clusters for cells in (1, 2)]
    fitting = [t for t in found if t.warps <= _MOST_WARPS and (t.cluster == 1 or t.warps >= 4)]
    processors = usual(device.processors)
    both: list[Tiling | Spread] = [*fitting, *_spreads(work, device, room)]
    return sorted(both, key=lambda tiling: tiling.nanoseconds(work, processors))
