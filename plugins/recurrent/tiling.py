"""How a layer's units, sequences and weights are shared out among blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES, Device, Program

_STAGES = 4
_LEAST_SHARED_BYTES = 99 << 10
"""What a block may have on any GPU from sm_80 on."""
_MOST_WARPS = 16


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

    def step_cycles(self) -> int:
        """Return an estimate of one step's time on an H100."""
        products = 26 * self._chunks * max(-(-self.warps // 4), 2)
        streamed = self._chunks - self._held - self._shared
        loads = self.warps * (16 * self._shared + 40 * streamed)
        cells = 40 * self.cells * -(-self.warps // 4)
        return max(products, loads) + cells + (200 if self.cluster == 1 else 500)

    def cycles(self, batch: int, directions: int, device: Device) -> int:
        """Return that estimate for all the sequences, which may take several waves."""
        clusters = directions * -(-batch // (4 * self.cells))
        at_once = max(device.processors * 7 // 8 // self.cluster, 1)
        return -(-clusters // at_once) * self.step_cycles()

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


def tilings(hidden: int, batch: int, directions: int, device: Device) -> list[Tiling]:
    """Return those that `device` can run, the likeliest to be fastest first."""
    clusters = (1, 2, 4, 8) if device.architecture >= 90 else (1,) * (device.architecture >= 80)
    room = HOPPER_SHARED_BYTES if device.architecture == 90 else _LEAST_SHARED_BYTES
    found = [Tiling(hidden, size, cells, room) for size in clusters for cells in (1, 2)]
    fitting = [t for t in found if t.warps <= _MOST_WARPS and (t.cluster == 1 or t.warps >= 4)]
    return sorted(fitting, key=lambda tiling: tiling.cycles(batch, directions, device))
