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
    names |= {"LAZY": 0, "PREFETCH": 1, "EARLY": 0}
    found = [Program.of("attention/plain.cu", **names).launched(queries=32)]
    if device.architecture < 80 or names["T"].itemsize != 2:
        return found
    ampere = Program.of("attention/ampere.cu", oldest=80, **names)
    found.insert(0, ampere.launched(queries=64, shared=256 * (-(-size // 16) * 16 + 8)))
    if size % 8:  # The others move multiples of 16 bytes.
        return found
    if device.architecture == 90:
        found = [_hopper(*tiles, **names) for tiles in _tiles(device, q, k[2], names)] + found
    is_decoding = usual(q[2]) <= 8 and usual(k[2]) > 256
    return [_decode(**names)] * is_decoding + found


def splits(processors: int, groups: int, keys: int) -> int:
    """Return into how many parts decode.cu cuts the keys, so that its blocks fill the GPU."""
    return max(min(min(2 * usual(processors), MOST_PARTS) // groups, keys // 128), 1)


def _decode(**names: Any) -> Program:
    pitch = -(-names["D"] // 16) * 16 + 8
    warps = 4 if names["D"] <= 128 else 2
    stages = min((99 << 10) // (warps * 64 * pitch), 4)  # What sm_86 lets a block have.
    program = Program.of("attention/decode.cu", oldest=80, WARPS=warps, STAGES=stages, **names)
    return program.launched(shared=warps * stages * 64 * pitch)


def _tiles(
    device: Device, q: Sequence[int], keys: int, names: dict[str, Any]
) -> Sequence[tuple[int, ...]]:
    """Return each tiling: warpgroups in a block, keys in a tile, and blocks on an SM.

    Large blocks are faster once they fill the GPU, and have enough keys to repay their start.
    """
    q, keys, processors = [*map(usual, q)], usual(keys), usual(device.processors)
    if q[3] > 128:
        return [(1, 64, 1)]
    small, large = ((1, 64, 2), (2, 128, 1)) if q[3] > 64 else ((1, 128, 3), (3, 128, 1))
    if q[3] <= 64 and (names["PADDED"] or names["BIAS_HAS_ROWS"]):
        # These need more registers, and smaller tiles skip more of the padding.
        return [(1, 128, 2), (1, 64, 4)][:: 1 if names["BIAS_HAS_ROWS"] and keys <= 128 else -1]
    blocks = q[0] * q[1] * -(-q[2] // (64 * large[0]))
    used = q[0] * q[1] * q[2] / max(-(-blocks // processors) * processors * 64 * large[0], 1)
    if q[3] > 64:
        is_large = keys >= 512 and used > 0.6
    else:
        is_large = keys >= 2048 and used > 0.88 and not names["BANDED"]
    return [large, small] if is_large else [small, large]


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
