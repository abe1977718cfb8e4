"""Where a tensor's heads lie in memory, for a layout such as `bshd` and a run of its heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.plugins.arguments import Address, struct
from trtbuild.plugins.spec import Dims, Operator, Tensor, may_equal
from trtbuild.shapes.feeds import Array

AXES = "bhsd"


def are_runs(heads: Sequence[int], inputs: int) -> bool:
    """Return whether it is empty, or a first head and a count for each of several inputs."""
    is_whole = inputs > 1 and len(heads) == 2 * inputs
    return not heads or (is_whole and min(heads[::2]) >= 0 and min(heads[1::2]) > 0)


def is_an_order(order: str) -> bool:
    return sorted(order.replace("3", "", 1)) == sorted(AXES) and order.endswith("d")


def as_heads(array: Array, order: str, role: int, run: Sequence[int]) -> Array:
    """Return a run of heads, or all, as [B, H, S, D]. `role` is its index on an axis `3`."""
    part = array.take(role, order.index("3")) if "3" in order else array
    heads: Array = np.einsum(f"{order.replace('3', '')}->{AXES}", part)
    return heads[:, run[0] : sum(run)] if run else heads


def sizes_of(
    operator: Operator, shapes: Sequence[Dims], number: int, order: str, run: Sequence[int]
) -> Dims:
    """Return the sizes of a run of an input's heads, or of all, as [B, H, S, D]."""
    named = dict(zip(order, shapes[number], strict=False))
    is_whole = len(shapes[number]) == len(order) and may_equal(named.get("3", 3), 3)
    operator.require(is_whole, f"input {number} laid out as {order}")
    batch, heads, rows, size = (named[axis] for axis in AXES)
    if run and isinstance(heads, int):
        operator.require(sum(run) <= heads, f"an input with {sum(run)} heads, and not {heads}")
    return batch, run[1] if run else heads, rows, size


@dataclass(frozen=True)
class Strided:
    """A tensor's sizes and strides, in elements, as batch, head, sequence and column."""

    pointer: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, order: str, role: int = 0, run: Sequence[int] = ()) -> Strided:
        strides = {axis: math.prod(tensor.shape[n + 1 :]) for n, axis in enumerate(order)}
        sizes = dict(zip(order, tensor.shape, strict=True))
        first, sizes["h"] = run or (0, sizes["h"])
        offset = role * strides.get("3", 0) + first * strides["h"]
        return cls(
            tensor.pointer + offset * tensor.dtype.itemsize,
            tuple(sizes[axis] for axis in AXES),
            tuple(strides[axis] for axis in AXES),
        )

    @property
    def steps(self) -> list[int]:
        """Its strides, with 0 for an axis of size 1."""
        return [stride * (size > 1) for stride, size in zip(self.strides, self.sizes, strict=True)]

    def struct(self) -> object:
        return struct(Address(self.pointer), *self.steps)
