"""Which convolution kernels, with which tiles, can do a problem. Filters are [K, R, S, C]."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from trtbuild.plugins.compiler import HOPPER_SHARED_BYTES, Device, Program
from trtbuild.plugins.conv.window import Windowed, up
from trtbuild.plugins.spec import DType

Make = Callable[..., Program]
"""`Program.of`, with the element type and the activation already given."""

_TIMED = 20
_THIN, _MANY = 8, 1 << 14
"""The most tiles of 32x32 weights, and the fewest pixels, with which thin.cu is the faster."""


def _stem_filters(filters: Sequence[int]) -> int:
    return 32 if filters[0] <= 32 else 64


def is_stem(conv: Windowed, filters: Sequence[int]) -> bool:
    """Return whether it has few channels, and its filters and a patch fit in shared memory."""
    height, width = (
        (tile - 1) * conv.strides[n] + (filters[n + 1] - 1) * conv.dilations[n] + 1
        for n, tile in enumerate((8, 16))
    )
    weights = _stem_filters(filters) * (up(filters[1] * filters[2], 4) * 16 + 8)
    return filters[3] <= 4 and 2 * weights + 8 * height * width <= (48 << 10) - 128


def stem(
    make: Make, conv: Windowed, filters: Sequence[int], dtype: DType, channels_first: bool
) -> Program:
    names = ("R", "S", "C", "STRIDE_Y", "STRIDE_X", "DILATION_Y", "DILATION_X")
    sizes: dict[str, Any] = dict(
        zip(names, (*filters[1:], *conv.strides, *conv.dilations), strict=True)
    )
    return make(
        "conv/stem.cu",
        X=dtype,
        FILTERS=_stem_filters(filters),
        CHANNELS_FIRST=channels_first,
        **sizes,
    )


def cutlass(make: Make, device: Device, pixels: int, filters: Sequence[int]) -> list[Program]:
    count, r, s, channels = filters
    alignment = next(n for n in (8, 2, 1) if channels % n == 0)
    fills = up(pixels, 128) * up(count, 128) >= device.processors
    tiles = [(128, 128 if count > 64 else 64), (64, 64)][:: 1 if fills else -1]
    return [
        make(
            "conv/cutlass.cu",
            "-default-device",
            headers="cutlass",
            PIXELS=tile[0],
            FILTERS=tile[1],
            ALIGNMENT=alignment,
            # Asynchronous copies move at least four bytes, and came with sm_80.
            STAGES=3 if alignment > 1 and device.architecture >= 80 else 2,
            IS_OPTIMISED=max(r, s) <= 32,
        )
        for tile in (tiles if alignment == 8 else [(64, 64)])
    ]


def portable(make: Make, device: Device, pixels: int, filters: Sequence[int]) -> Program:
    fills = up(pixels, 128) * up(filters[0], 64) >= 2 * device.processors
    return make(
        "conv/portable.cu", PIXELS=128 if fills else 64, IS_PACKED=filters[3] % 8 == 0
    ).launched(FILTERS=64)


def is_thin(conv: Windowed, filters: Sequence[int], pixels: int) -> bool:
    """Return whether it is a 1x1 convolution of many pixels and few channels.

    TMA is as fast with 64, which are a whole row of its tiles.
    """
    count, *window, channels = filters
    is_small = channels < 128 and channels != 64 and up(channels, 32) * up(count, 32) <= _THIN
    is_packed = count % 8 == channels % 8 == 0
    return conv.is_pointwise(window) and is_packed and is_small and pixels >= _MANY


def thin(make: Make, filters: Sequence[int]) -> list[Program]:
    chunks, rows = up(filters[3], 32), 32 * up(filters[0], 32)
    program = make("conv/thin.cu", CHUNKS=chunks).launched(shared=rows * (64 * chunks + 2))
    shares = sorted({1, up(rows, 64), rows // 32})
    return [program.launched(threads=n, shares=each) for each in shares for n in (256, 128)]


def corners(conv: Windowed, window: Sequence[int]) -> list[list[int]]:
    """Return where the first window starts, and how far before the end the last may."""
    ends = [conv.pads[n + 2] - (window[n] - 1) * conv.dilations[n] for n in (0, 1)]
    return [[-pad for pad in conv.pads[:2]], ends]


def suits_hopper(conv: Windowed, filters: Sequence[int], groups: int = 1) -> bool:
    """Return whether TMA can do it: it moves multiples of 16 bytes, and has small fields."""
    reach = [n for corner in corners(conv, filters[1:3]) for n in corner]
    reach += [(filters[n + 1] - 1) * conv.dilations[n] for n in (0, 1)]
    return (
        filters[0] // groups % 8 == filters[3] % 8 == 0
        and max(conv.strides) <= 8
        and max(map(abs, reach)) < 128
    )


def hopper(
    make: Make, device: Device, pixels: int, filters: Sequence[int], parts: int, has_residual: bool
) -> list[Program]:
    """Return the wgmma tilings, in the order of a rough estimate of their cycles.

    `parts` are the convolution's groups, and `groups` a block's warpgroups.
    """
    count, (r, s, channels) = filters[0] // parts, filters[1:]
    depth = next(n for n in (16, 32, 64) if channels <= n or n == 64)
    steps, found = r * s * up(channels, depth), dict[tuple[int, ...], tuple[float, Program]]()
    for groups, width, split_k, crowd in itertools.product(
        (1, 2), (32, 64, 128, 256), (1, 2, 4, 8), (1, 2, 3, 4)
    ):
        blocks, own = (
            up(pixels, 64 * groups) * up(count, width) * parts * split_k,
            up(steps, split_k),
        )
        if (
            width >= max(2 * count, 64)
            or (width == 256 and groups == 1)
            or (groups == 2 and pixels <= 64)
        ):
            continue
        if split_k > 1 and (
            blocks > 1.5 * device.processors or own < 4 or width > 128 or split_k > 4 * groups
        ):
            continue
        if crowd > min(
            {256: 1, 128: 4 - groups}.get(width, 6 - groups), max(up(blocks, device.processors), 2)
        ):
            continue
        stage, results = 2 * depth * (64 * groups + width), 128 * groups * width
        inbox = 2 * results * (split_k - 1) // split_k
        spare = HOPPER_SHARED_BYTES // crowd - 3500 - results * has_residual - inbox
        stages = min(spare // stage, own, 12)
        # Results go where the stages were. A residual arrives too early for that.
        ring = max(stages * stage, results * (not has_residual))
        if stages < min(own, 2) or ring > spare:
            continue
        rounds, together = (
            up(blocks, device.processors),
            min(crowd, up(blocks, device.processors)),
        )
        step = max(stage / 48, groups * width * depth / 32, 900 / (stages * together))
        # Clusters are slow to place on a GPU that is nearly full.
        joining = 900 + inbox / 32 + 4000 * (split_k > 2 and blocks > 0.9 * device.processors)
        ends = 1500 + 6 * width + joining * (split_k > 1)
        cycles = (
            rounds * (own * step + results / 24) + up(rounds, together) * ends + 300 * (crowd == 1)
        )
        program = make("conv/hopper.cu", oldest=90, GROUPS=groups, FILTERS=width)
        settings = {"stages": stages, "split_k": split_k, "out_offset": ring * has_residual}
        settings["inbox_offset"] = ring + results * has_residual
        shared = 1024 + settings["inbox_offset"] + inbox
        found[groups, width, split_k, stages] = (
            cycles,
            program.launched(PIXELS=64 * groups, depth=depth, shared=shared, **settings),
        )
    return [program for _, program in sorted(found.values(), key=lambda pair: pair[0])[:_TIMED]]
