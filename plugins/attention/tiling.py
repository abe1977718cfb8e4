"""Which attention kernel, with which tiles, suits a GPU and a problem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES, Device, Program
from trtbuild.plugins.traced import usual

MOST_PARTS = 288
"""How many blocks may leave partial sums in the workspace."""


def programs(
    device: Device, q: Sequence[int], k: Sequence[int], may_share: bool, **names: Any
) -> list[Program]:
    """Return the kernels that can do it, the best first. `q` and `k` are [B, H, S, D]."""
    size = names["D"] = q[3]
    names |= {"OVERLAP": 0, "TURNS": 1, "EARLY": 0}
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
    stages = min((99 << 10) // (warps * 64 * pitch), 4)  # What sm_86 lets a block have.
    program = Program.of("attention/decode.cu", oldest=80, WARPS=warps, STAGES=stages, **names)
    return program.launched(shared=warps * stages * 64 * pitch)


def _tiles(
    device: Device, q: Sequence[int], k: Sequence[int], may_share: bool, names: dict[str, Any]
) -> Sequence[tuple[int, ...]]:
    """Return each tiling: warpgroups in a block, keys in a tile, blocks on an SM, heads in a block.

    With 0 blocks, it is the persistent kernel. That is faster once it fills the GPU with long rows.
    """
    (batch, heads, rows, size), keys = map(usual, q), usual(k[2])
    processors = usual(device.processors)

    def fills(groups: int) -> float:
        blocks = batch * heads * -(-rows // (64 * groups))
        slots = -(-blocks // processors) * processors
        return float(batch * heads * rows / max(slots * 64 * groups, 1))

    if size > 128:
        return [(1, 64, 1)]
    if size > 64:
        small, large, is_large = (1, 64, 2), (2, 128, 0), keys >= 512 and fills(2) > 0.6
        if not (names["BANDED"] and may_share and q[1] // k[1] % 2 == 0):
            return _first(large if is_large else small, small, large)
        shared = (2, 64, 0, 2)
        return _first(
            small if not is_large else shared if keys < 2048 else large, small, large, shared
        )
    tiny, narrow, large = (1, 32, 4), (1, 64, 4), (3, 128, 0)
    wide = (1, 128, 2 if names["BIAS_HAS_ROWS"] else 3)  # A bias needs more registers.
    if keys <= 64:
        best = tiny if keys <= 32 else narrow
    elif names["BIAS_HAS_ROWS"]:
        best = wide if keys <= 128 else narrow
    elif names["PADDED"]:
        best = narrow if names["BANDED"] else wide
    else:
        best = large if keys >= 2048 and fills(3) > 0.88 and not names["BANDED"] else wide
    is_bare = not (names["PADDED"] or names["BIAS_HAS_ROWS"])
    return _first(best, tiny, narrow, wide, *[large] * is_bare)


def _first(best: tuple[int, ...], *tilings: tuple[int, ...]) -> list[tuple[int, ...]]:
    return sorted(tilings, key=lambda tiles: tiles != best)


def _hopper(groups: int, keys: int, blocks: int, heads: int = 1, **names: Any) -> Program:
    size, is_persistent = names["D"], not blocks
    columns = 64 if -(-size // 32) % 2 == 0 else 32
    row = 2 * -(-size // columns) * columns
    fixed = 1024 + groups * 64 * row * (1 + is_persistent)
    room = HOPPER_SHARED_BYTES // max(blocks, 1) - fixed - 1300
    stages = min(max(room // (2 * keys * row), 2), 4)
    return Program.of(
        "attention/persistent.cu" if is_persistent else "attention/hopper.cu",
        oldest=90,
        GROUPS=groups,
        HEADS=heads,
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
