"""The patches that the blocks of narrow.cu can take. Filters are [K, R, S, C]."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.conv.window import Windowed, even, up
from trtbuild.plugins.launch import Launcher
from trtbuild.shapes.ranges import Shape

WIDTHS = (1, 2, 4, 8, 16, 24)
_TIMED = 6
_MOST_SHARED = 63 << 10
_MOST_ROWS = 31
"""Of a window, as each has registers of its own."""


class Patch(NamedTuple):
    packs: int
    across: int
    down: int
    threads: int
    shared: int


def suits(filters: Sequence[int], groups: int) -> bool:
    count, r, _, width = filters
    return width in WIDTHS and count == groups * width and count % 8 == 0 and r <= _MOST_ROWS


def rows_of(conv: Windowed, out: Sequence[int]) -> int:
    """Return the height of a strip. A higher one loads fewer rows, and gives fewer warps work."""
    return 7 if conv.strides[0] == 1 and out[1] > 8 else 4


@functools.lru_cache(1024)
def patches(
    conv: Windowed, filters: Shape, out: Shape, rows: int, device: Device, hidden: int
) -> list[Patch]:
    """Return those that fit in shared memory, by their cycles in a model fitted on an H100.

    With the `hidden` units of a squeeze-and-excitation, a patch has at least 2 packs and 4 columns.
    """
    (count, r, s, width), (batch, high, wide) = filters, (max(size, 1) for size in out[:3])
    chunks, found = up(width, 8), dict[Patch, float]()
    for packs, across, down in itertools.product(
        {
            chunks * even(count // 8 // chunks, max(most // chunks, 1))
            for most in (1, 2, 4, 8)[hidden > 0 :]
        },
        {max(even(wide, most), 4 * (hidden > 0)) for most in (8, 16, 32)},
        {even(up(high, rows), most) for most in (1, 2, 4, 8, 16, 32)},
    ):
        columns = (across - 1) * conv.strides[1] + (s - 1) * conv.dilations[1] + 1
        loaded = columns * ((down * rows - 1) * conv.strides[0] + (r - 1) * conv.dilations[0] + 1)
        pixels = loaded + across * down * rows
        shared = 16 * (packs * (1 + r * s * width) + pixels * (packs | 1))
        items = packs * up(across * down, 16)
        shared += 16 * (packs + hidden * (packs | 1) + 2 * items) if hidden else 0
        if shared > _MOST_SHARED:
            continue
        blocks = batch * up(count, 8 * packs) * up(wide, across) * up(high, down * rows)
        each, products = up(blocks, device.processors), rows * r * s * chunks
        work = pixels * (0.7 * packs + 1.1) + 0.55 * items * products + 0.5 * hidden * (packs + 2)
        for threads in (128, 256):
            waves = up(each, min((200 << 10) // shared, 768 // threads))
            wait = up(32 * items, threads) * (300 + 4.3 * products) + 46 * up(
                pixels * packs, threads
            )
            found[Patch(packs, across, down, threads, shared)] = (
                each * (work + 1.4 * threads) + waves * wait
            )
    return sorted(found, key=found.__getitem__)


def programs(
    make: Callable[..., Program],
    conv: Windowed,
    device: Device,
    out: Shape,
    filters: Shape,
    hidden: int = 0,
) -> list[Program]:
    """Return the likeliest. `make` is given the kernel's constants."""
    rows, (_, r, s, width) = rows_of(conv, out), filters
    program = make(
        R=r, S=s, WIDTH=width, ROWS=rows, STRIDE_Y=conv.strides[0], DILATION_Y=conv.dilations[0]
    )
    found = patches(conv, filters, out, rows, device, hidden)[:_TIMED]
    return [program.launched(**patch._asdict()) for patch in found]


def launch(gpu: Launcher, out: Shape, problem: object, *more: object) -> int:
    """Launch it, and return how many blocks an image has."""
    given, (batch, high, wide, count) = gpu.program.constants, out
    packs, across, down = given["packs"], given["across"], given["down"]
    each = up(count, 8 * packs) * up(wide, across) * up(high, down * given["ROWS"])
    arguments = problem, packs, across, down, *more
    gpu("convolve", batch * each, given["threads"], *arguments, shared=given["shared"], pdl=True)
    return each
