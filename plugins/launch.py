"""What an operator puts on a stream, as data: kernels, grids, arguments and memsets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtbuild.plugins.arguments import Argument, Tensor, TensorMap, argument
from trtbuild.plugins.compiler import Program


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Argument, ...]
    shared: int
    pdl: bool
    cluster: int
    cooperative: bool = False


class Memset(NamedTuple):
    address: int
    size: int


@dataclass(frozen=True)
class Launcher:
    """All that an operator may do to the GPU. It records the steps, and runs none."""

    program: Program
    processors: int
    steps: list[Launch | Memset] = field(default_factory=list)

    def __call__(
        self,
        kernel: str,
        blocks: int | Sequence[int],
        threads: int,
        *arguments: Any,
        shared: int = 0,
        pdl: bool = False,
        cluster: int = 1,
        early: bool = False,
        cooperative: bool = False,
    ) -> None:
        """Launch a kernel with tensors, scratch buffers, None, numbers, structs or ctypes objects.

        Args:
            shared: Bytes of dynamic shared memory.
            pdl: Use programmatic dependent launch; the kernel must then call `pdl_wait`.
            cluster: How many neighbouring blocks can reach each other's shared memory.
            early: The name of `pdl` in release 0.1.0.
            cooperative: Run all blocks at once, so that they may wait for each other. It
                overrides `pdl`.
        """
        grid = (*(blocks if isinstance(blocks, Iterable) else [blocks]), 1, 1)[:3]
        given = tuple(map(argument, arguments))
        pdl = (pdl or early) and not cooperative
        self.steps.append(Launch(kernel, grid, threads, given, shared, pdl, cluster, cooperative))

    def zero(self, pointer: int, size: int) -> None:
        """Set `size` bytes to zero."""
        self.steps.append(Memset(pointer, size))

    @staticmethod
    def alarm(message: str) -> Argument:
        """Return an `Alarm` of alarm.cuh, by which a kernel makes the call fail with `message`."""
        return Argument("alarm", message)

    @staticmethod
    def tensor_map(
        pointer: int, sizes: Sequence[int], strides: Sequence[int], tile: Sequence[int]
    ) -> Argument:
        """Return a tiled `TensorMap` as an argument."""
        made = TensorMap(pointer, (*sizes,), (*strides,), (*tile,), (1,) * len(sizes))
        return Argument("tensor map", made)

    @staticmethod
    def pixel_map(
        x: Tensor, corners: Sequence[Sequence[int]], strides: Sequence[int], tile: Sequence[int]
    ) -> Argument:
        """Return an im2col map of [N, H, W, C]. `corners` and `strides` have the height first."""
        sizes, box = x.shape[::-1], tuple((*corner[::-1],) for corner in corners)
        pitches = tuple(math.prod(sizes[:axis]) for axis in (1, 2, 3))
        made = TensorMap(x.pointer, sizes, pitches, (*tile,), (1, *strides[::-1], 1), box)
        return Argument("tensor map", made)
