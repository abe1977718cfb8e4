"""Limits on what is read. They lie well above real use, and bound what a bad file can cost."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trtbuild.errors import InputError

RANK = 32
ELEMENTS = 1 << 32
SAMPLE_BYTES = 4 << 30
PIXELS = 1 << 27
NESTING = 16
MAX_GROWTH = 64.0
"""How many times the elements of its first max shapes an engine may grow to, by default."""


def check_shape(shape: Sequence[int], what: str) -> None:
    if len(shape) > RANK:
        raise InputError(
            f"{what} has {len(shape):,} axes, and the limit is {RANK}", hint="check that shape"
        )
    if math.prod(size for size in shape if size > 0) > ELEMENTS:
        raise InputError(
            f"{what} is {'x'.join(map(str, shape))}, and the limit is {ELEMENTS:,} elements",
            hint="check that shape",
        )


def check_sample(size: int, source: str) -> None:
    if size > SAMPLE_BYTES:
        raise InputError(
            f"{source} would take {size:,} bytes, and the limit is {SAMPLE_BYTES >> 30} GiB",
            hint="split it into smaller samples",
        )
