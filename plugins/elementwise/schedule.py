"""How a part's points are dealt to threads: in runs, through a tile, or along a loop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from trtbuild.plugins.elementwise.code import Code, Part, Polynomial, Step, fixed
from trtbuild.plugins.elementwise.operations import INDEX, REDUCTIONS, dtype_of

THREADS, LANES = 256, 8
_BUSY = 1 << 15
"""About the fewest threads that keep a large GPU busy."""
_TILES = {(64, 32): 1, (32, 64): 1, (128, 16): 1.2, (16, 128): 1.2, (256, 8): 1.5, (8, 256): 1.5}
"""With their costs: short rows use less of each line of the cache."""
_SHARED_BYTES, _CACHED = 36 << 10, 1024
"""An input with fewer elements than the second is read well in any order."""


class Run(NamedTuple):
    """How a step's result changes over the lanes of one thread."""

    slope: int | None
    """0 if it does not, 1 if it counts up, and None for anything else."""
    multiple: int = 1
    """What is known to divide both the number of lanes and an index at the first lane."""


class Lanes(NamedTuple):
    """The neighbouring points along one axis that a thread takes together."""

    axis: int
    length: int

    def runs_in(self, box: Sequence[Any], but: int = -1) -> Any:
        sizes = (-(-size // self.length) if n == self.axis else size for n, size in enumerate(box))
        return math.prod(size for axis, size in enumerate(sizes) if axis != but)


class Flat(NamedTuple):
    lanes: Lanes
    repeats: int

    def blocks(self, box: Sequence[Any]) -> Any:
        return -(-self.lanes.runs_in(box) // (THREADS * self.repeats))


class Tiled(NamedTuple):
    """A transpose, whose `staged` loads go along `across` into shared memory."""

    lanes: Lanes
    across: Lanes
    staged: tuple[int, ...]
    width: int
    height: int

    def blocks(self, box: Sequence[Any]) -> Any:
        each = {self.lanes.axis: self.width, self.across.axis: self.height}
        return math.prod(-(-size // each.get(axis, 1)) for axis, size in enumerate(box))


class Looped(NamedTuple):
    """A reduction, in which a `group` of threads shares each loop."""

    lanes: Lanes
    loop: int
    group: int
    repeats: int
    """How many of a thread's turns are unrolled, so that their loads overlap."""

    def blocks(self, box: Sequence[Any]) -> Any:
        return -(-self.lanes.runs_in(box, but=self.loop) // (THREADS // self.group))


Schedule = Flat | Tiled | Looped


def multiple_of(size: Polynomial, lanes: int) -> int:
    return math.gcd(lanes, *(term[0] for term in size))


def runs(code: Code, part: Part, lanes: Lanes) -> list[Run]:
    """Return each step's run."""
    found, length = list[Run](), lanes.length
    for step in part.steps:
        given = [found[operand] for operand in step.operands]
        slopes, is_index = [run.slope for run in given], step.dtype == INDEX
        is_folded = step.op in REDUCTIONS and lanes.axis == part.loop
        run = Run(0 if is_folded or all(slope == 0 for slope in slopes) else None)
        match step.op if is_index else "", slopes:
            case "Axis", _ if step.number == lanes.axis and length > 1:
                run = Run(1, length)
            case "Size", _:
                run = Run(0, multiple_of(code.sizes[step.number], length))
            case "Constant", _:
                run = Run(0, math.gcd(step.number, length))
            case ("Add", [0, 0] | [0, 1] | [1, 0]) | ("Sub", [0, 0] | [1, 0]):
                run = Run(int(1 in slopes), math.gcd(given[0].multiple, given[1].multiple))
            case "Mul", [0, 0]:
                run = Run(0, math.gcd(given[0].multiple * given[1].multiple, length))
            case "Less", [1, 0] if given[0].multiple == given[1].multiple == length:
                run = Run(0)
        found.append(run)
    return found


def schedule(code: Code, part: Part) -> Schedule:
    last = len(part.extents) - 1
    # A thread that stores more than 16 bytes in a row writes half sectors.
    widest = max(dtype_of(code.outputs[output].dtype).itemsize for output, _ in part.stores)
    most = min(16 // widest, LANES)
    if part.loop >= 0:
        return _looped(code, part, most)
    if tiled := _tiled(code, part, _lanes(part, last, most)):
        return tiled
    each = min(max(_power_below(math.prod(part.usual) // _BUSY), 2), LANES)
    lanes = _lanes(part, last, min(most, each))
    return Flat(lanes, each // lanes.length)


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def _lanes(part: Part, axis: int, most: int) -> Lanes:
    """Return runs that start aligned: in every shape, or else in those like the usual one."""
    if len(part.extents) == 1:
        return Lanes(axis, most)
    return Lanes(axis, math.gcd(fixed(part.extents[axis]) or part.usual[axis], most))


def _elements(code: Code, load: Step) -> int:
    """Return the size of a load's input, with a dim that varies taken to be large."""
    return math.prod(fixed(dim) or _CACHED for dim in code.inputs[load.number].dims)


def _contiguous(code: Code, part: Part, axis: int) -> dict[int, int | None]:
    """Return the slope of each load's offset along an axis, for the inputs that are not small."""
    found = runs(code, part, Lanes(axis, LANES))
    return {
        number: found[step.operands[0]].slope
        for number, step in enumerate(part.steps)
        if step.op == "Load" and _elements(code, step) >= _CACHED
    }


def _tiled(code: Code, part: Part, lanes: Lanes) -> Tiled | None:
    along = _contiguous(code, part, lanes.axis)
    strided = [
        (axis, number)
        for axis in range(lanes.axis)
        if min(part.usual[axis], part.usual[-1]) >= LANES
        for number, slope in _contiguous(code, part, axis).items()
        if slope == 1 and along[number] is None
    ]
    if not strided:
        return None
    ((across, _),) = Counter(axis for axis, _ in strided).most_common(1)
    staged, room = [], _SHARED_BYTES
    for number in (number for axis, number in strided if axis == across):
        room -= THREADS * (LANES * dtype_of(part.steps[number].dtype).itemsize + 8)
        staged += [number] if room >= 0 else []
    width, height = part.usual[-1], part.usual[across]
    tile = min(_TILES, key=lambda t: -(-width // t[0]) * -(-height // t[1]) * _TILES[t])
    return Tiled(lanes, _lanes(part, across, LANES), tuple(staged), *tile)


def _looped(code: Code, part: Part, most: int) -> Looped:
    def votes(axis: int) -> int:
        slopes = _contiguous(code, part, axis)
        return sum(_elements(code, part.steps[load]) for load in slopes if slopes[load] == 1)

    if any(step.op in REDUCTIONS and step.dtype == "int64" for step in part.steps):
        most = min(most, 4)  # Threads exchange at most 32 bytes each.
    kept = [axis for axis in range(len(part.extents)) if part.stores_loop or axis != part.loop]
    is_free = not part.stores_loop and (not kept or votes(part.loop) >= votes(kept[-1]))
    lanes = _lanes(part, part.loop, LANES) if is_free else _lanes(part, kept[-1], most)
    is_row = lanes.axis == part.loop
    turns = -(-part.usual[part.loop] // (lanes.length if is_row else 1))
    wanted = max(2 * _BUSY // lanes.runs_in(part.usual, but=part.loop), 4)
    wanted = max(wanted, 32, turns // 8) if is_row else wanted
    group = min(_power_below(wanted), _power_below(2 * turns - 1), THREADS if is_row else 128)
    repeats = min(_power_below(2 * -(-turns // group) - 1), 8 if lanes.length < 4 else 4)
    return Looped(lanes, part.loop, group, repeats)
