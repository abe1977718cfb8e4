"""How a part's points are dealt to threads: in runs along the last axis, perhaps through a tile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from trtbuild.plugins.elementwise.code import Code, Part, Polynomial, fixed
from trtbuild.plugins.elementwise.operations import INDEX, dtype_of

THREADS, LANES = 256, 8
_TILES = {(64, 32): 1, (32, 64): 1, (128, 16): 1.2, (16, 128): 1.2, (256, 8): 1.5, (8, 256): 1.5}
"""With their costs: short rows use less of each line of the cache."""
_SHARED_BYTES, _CACHED = 40 << 10, 1024
"""An input with fewer elements than the second is read well in any order."""


class Run(NamedTuple):
    """How a step's result changes over the lanes of one thread."""

    slope: int | None
    """0 if it does not, 1 if it counts up, and None for anything else."""
    multiple: int = 1
    """What is known to divide both the number of lanes and an index at the first lane."""


class Schedule(NamedTuple):
    lanes: int
    across: int | None = None
    """For a transpose, the axis along which the `staged` loads are contiguous."""
    staged: tuple[int, ...] = ()
    tile: tuple[int, int] = 0, 0
    """Its lengths along the last axis and `across`."""

    def blocks(self, box: Sequence[Any]) -> Any:
        if self.across is None:
            return -(-math.prod(box[:-1]) * -(-box[-1] // self.lanes) // THREADS)
        others = [size for axis, size in enumerate(box[:-1]) if axis != self.across]
        along, across = -(-box[-1] // self.tile[0]), -(-box[self.across] // self.tile[1])
        return math.prod(others) * along * across


def multiple_of(size: Polynomial, lanes: int) -> int:
    return math.gcd(lanes, *(term[0] for term in size))


def runs(code: Code, part: Part, axis: int, lanes: int) -> list[Run]:
    """Return each step's run, when the lanes go along that axis."""
    found: list[Run] = []
    for step in part.steps:
        given = [found[operand] for operand in step.operands]
        slopes, is_index = [run.slope for run in given], step.dtype == INDEX
        run = Run(0 if all(slope == 0 for slope in slopes) else None)
        match step.op if is_index else "", slopes:
            case "Axis", _ if step.number == axis and lanes > 1:
                run = Run(1, lanes)
            case "Size", _:
                run = Run(0, multiple_of(code.sizes[step.number], lanes))
            case "Constant", _:
                run = Run(0, math.gcd(step.number, lanes))
            case ("Add", [0, 0] | [0, 1] | [1, 0]) | ("Sub", [0, 0] | [1, 0]):
                run = Run(int(1 in slopes), math.gcd(given[0].multiple, given[1].multiple))
            case "Mul", [0, 0]:
                run = Run(0, math.gcd(given[0].multiple * given[1].multiple, lanes))
            case "Less", [1, 0] if given[0].multiple == given[1].multiple == lanes:
                run = Run(0)
        found.append(run)
    return found


def schedule(code: Code, part: Part) -> Schedule:
    last, length = len(part.extents) - 1, fixed(part.extents[-1])
    if tiled := _tiled(code, part):
        return tiled
    known = multiple_of(part.extents[-1], LANES)
    return Schedule(LANES if not last or (length is None and known == 1) else known)


def _tiled(code: Code, part: Part) -> Schedule | None:
    last, lengths = len(part.extents) - 1, [fixed(extent) or 1024 for extent in part.extents]
    slopes = [[run.slope for run in runs(code, part, axis, LANES)] for axis in range(last + 1)]
    strided = [
        (axis, number, dtype_of(step.dtype).itemsize)
        for number, step in enumerate(part.steps)
        if step.op == "Load" and slopes[last][step.operands[0]] is None
        if math.prod(fixed(dim) or _CACHED for dim in code.inputs[step.number].dims) >= _CACHED
        for axis in range(last)
        if slopes[axis][step.operands[0]] == 1 and lengths[axis] >= LANES
    ]
    if not strided or lengths[last] < LANES:
        return None
    ((across, _),) = Counter(axis for axis, _, _ in strided).most_common(1)
    staged, room = [], _SHARED_BYTES
    for axis, number, size in strided:
        if axis == across and (room := room - THREADS * (LANES * size + 8)) >= 0:
            staged.append(number)
    width, height = lengths[last], lengths[across]
    tile = min(_TILES, key=lambda t: -(-width // t[0]) * -(-height // t[1]) * _TILES[t])
    return Schedule(LANES, across, tuple(staged), tile)
