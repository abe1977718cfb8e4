"""Keeping down the host memory that TensorRT-RTX holds on to."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BUDGET = 4 << 30
_NOTABLE = 1 << 20


def resident() -> int:
    """Return this process's resident bytes, or 0 where there is no /proc."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return 0


def trim() -> None:
    """Give freed pages back, which glibc would keep in each calling thread's arena."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Residue:
    """What compiling for new shapes has left in memory, which can be 500 MiB for each.

    Most of it goes if the kernels are loaded again from their serialised form. A shape counts only
    once, so that such loading cannot itself use up the budget.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._counted: set[Hashable] = set()

    def is_due(self, shapes: Hashable) -> bool:
        """Return whether to free it now, which is only before a new shape's slow call."""
        return self.bytes > BUDGET and shapes not in self._counted

    @contextmanager
    def counting(self, shapes: Hashable) -> Iterator[None]:
        if shapes in self._counted:
            yield
            return
        before = resident()
        yield
        if (growth := resident() - before) > _NOTABLE:
            self.bytes += growth
            self._counted.add(shapes)
