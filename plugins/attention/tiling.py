"""Which attention kernel, with which tiles, suits a GPU and a problem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES, Device, Program
from trtbuild.plugins.traced import usual

Tiles = tuple[int, ...]
MOST_PARTS = 288
"""How many blocks may leave partial sums in the workspace."""


def programs(
    device: Device, q: Sequence[int], k: Sequence[int], may_share: bool, **names: Any
) -> list[Program]:
    """Return the kernels that can do it, the best first. `q` and `k` are [B, H, S, D]."""
    size = names["D"] = q[3]
    found = [Program.of("attention/plain.cu", **names).launched(queries=32)]
    if device.architecture < 80 or names["T"].itemsize != 2:
        return found
    ampere = Program.of("attention/ampere.cu", oldest=80, **names)
    found.insert(0, ampere.launched(queries=64, shared=256 * (-(-size // 16) * 16 + 8)))
    if size % 8:  # The others move multiples of 16 bytes.
        return found
    decode, is_long = _decode(**names), usual(k[2]) > (256 if q[1] > k[1] else 512)
    tilings = _tiles(device, q, k, may_share, names) if device.architecture == 90 else []
    found = [_hopper(*tiles, **names) for tiles in tilings] + found
    found.insert(0 if is_long and q[2] <= 8 else len(tilings) or 1, decode)
    return found


def splits(processors: int, groups: int, keys: int) -> int:
    """Return into how many parts decode.cu cuts the keys, so that its blocks fill the GPU."""
    return max(min(min(2 * processors, MOST_PARTS) // groups, keys // 128), 1)


def _decode(**names: Any) -> Program:
    pitch = -(-names["D"] // 16) * 16 + 8
    warps = 4 if names["D"] <= 128 else 2
    stages = min((98 << 10) // (warps * 64 * pitch), 4)  # A block on sm_86 has 99 KiB.
    program = Program.of("attention/decode.cu", oldest=80, WARPS=warps, STAGES=stages, **names)
    return program.launched(shared=warps * stages * 64 * pitch)


def _tiles(
    device: Device, q: Sequence[int], k: Sequence[int], may_share: bool, names: dict[str, Any]
) -> Sequence[Tiles]:
    """Return each tiling: warpgroups in a block, keys in a tile, blocks on an SM, heads in a block.

    With 0 blocks, it is the persistent kernel. That is faster once it fills the GPU with long rows.
    """
    (batch, heads, rows, size), keys = map(usual, q), usual(k[2])
    processors = usual(device.processors)

    if size > 128:
        return [(1, 64, 1)]
    if size > 64:
        small, large, shared = (1, 64, 2), (2, 128, 0), (2, 64, 0, 2)
        slots = -(-batch * heads * -(-rows // 128) // processors) * processors
        best: Tiles = large if keys >= 512 and batch * heads * rows > 0.6 * 128 * slots else small
        if not (names["BANDED"] and may_share and q[1] // k[1] % 2 == 0):
            return _first(best, small, large)
        return _first(shared if best == large and keys < 2048 else best, small, large, shared)
    tiny, narrow, large = (1, 32, 4), (1, 64, 4), (3, 128, 0)
    wide = (1, 128, 2 if names["BIAS_HAS_ROWS"] else 3)  # A bias needs more registers.
    is_bare = not (names["PADDED"] or names["MASK"] or names["BANDED"])
    if keys <= 64:
        best = tiny if keys <= 32 else narrow
    elif names["PADDED"] and names["BANDED"] and not names["BIAS_HAS_ROWS"]:
        best = narrow
    else:
        best = large if is_bare and _pairs_win(batch * heads, rows, keys, processors) else wide
    return _first(best, tiny, narrow, wide, *[large] * is_bare)


def _pairs_win(heads: int, rows: int, keys: int, processors: int) -> bool:
    """Return whether pairs of persistent blocks beat small ones, by their µs on an H100."""
    steps, pairs = -(-keys // 128), max(processors // 2, 1)
    rounds = -(-heads * -(-rows // 192) // pairs) / 2
    waves, rest = divmod(-(-heads * -(-rows // 64) // processors), 3)
    return 3.5 + rounds * (1.45 * steps + 0.8) < 2 + steps * (1.7 * waves + (0, 0.95, 1.25)[rest])


def _first(best: Tiles, *tilings: Tiles) -> list[Tiles]:
    return sorted(tilings, key=lambda tiles: tiles != best)


def _hopper(groups: int, keys: int, blocks: int, heads: int = 1, **names: Any) -> Program:
    size, is_persistent, is_paired = names["D"], not blocks, groups == 3
    columns = 64 if -(-size // 32) % 2 == 0 else 32
    row = 2 * -(-size // columns) * columns
    fixed = 1024 + groups * 64 * row * (1 + is_persistent)
    fixed += groups * 128 * (row + 16) * is_paired
    room = HOPPER_SHARED_BYTES // max(blocks, 1) - fixed - 1300
    stages = min(max(room // (2 * keys * row), 2), 4)
    return Program.of(
        "attention/persistent.cu" if is_persistent else "attention/hopper.cu",
        oldest=90,
        GROUPS=groups,
        HEADS=heads,
        PAIRED=is_paired,
        KEYS=keys,
        BLOCKS=blocks,
        COLUMNS=columns,
        STAGES=stages,
        **names,
    ).launched(
        queries=64 * groups // heads,
        shared=fixed + stages * 2 * keys * row,
        persistent=is_persistent,
    )
