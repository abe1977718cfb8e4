"""What Norm and Embedding share: all that follows the sum of their rows."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.levels import LEVELS, number_of_levels, quantised
from trtbuild.plugins.norm.tiling import MAX_WIDTH, Tiling, tiling_for
from trtbuild.plugins.spec import ALL_FLOATS, FLOAT32, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.intervals import broadcast, maximum

T = TypeVar("T")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NONE, SAME = "none", "same"
AXES = 4
"""The most axes before the last one, where operands are broadcast."""


@dataclass(frozen=True)
class RowOperator(Operator):
    """An operator that sums rows and normalises the sum over its last axis, in FP32.

    Its own inputs are followed by those of `residual`, `scale`, `bias` and `factors` that it has.
    The last three are float32 vectors. Its outputs are those of the norm, the sum and the levels
    whose type is not `none`.
    """

    epsilon: float = 1e-5
    centred: bool = True
    """LayerNorm if true, and RMS norm if not."""
    has_residual: bool = False
    by_position: bool = False
    """Whether the residual is a table, whose row n is added at index n of the last axis but one."""
    has_scale: bool = False
    has_bias: bool = False
    constant_weights: bool = False
    """Whether the vectors may be read before the kernel before this one has ended."""
    activation: str = "identity"
    to: str = SAME
    """The norm's type: a NumPy name, `none`, or `same` as the first float input."""
    sum_to: str = NONE
    levels_to: str = NONE
    """An 8-bit type, for the norm times `factors`, rounded and saturated."""

    family = "norm"

    @property
    @abc.abstractmethod
    def own_inputs(self) -> int: ...

    @property
    def output_count(self) -> int:  # type: ignore[override]
        return sum(self._made)

    @property
    def _made(self) -> list[bool]:
        return [name != NONE for name in (self.to, self.sum_to, self.levels_to)]

    @property
    def _given(self) -> list[bool]:
        return [self.has_residual, self.has_scale, self.has_bias, self.levels_to != NONE]

    def optional(self, inputs: Sequence[T]) -> list[T | None]:
        """Return the residual, the scale, the bias and the factors, or None for each it lacks."""
        return _spread(inputs[self.own_inputs :], self._given)

    def results(self, outputs: Sequence[T]) -> list[T | None]:
        """Return the norm, the sum and the levels, or None for each it lacks."""
        return _spread(outputs, self._made)

    def _types(self, dtypes: Sequence[DType], first: int) -> list[DType]:
        count = self.own_inputs + sum(self._given)
        self.require(len(dtypes) == count, f"{count} inputs, with these attributes")
        residual, *vectors = self.optional(dtypes)
        terms = [dtype.name for dtype in (dtypes[first], residual) if dtype is not None]
        self.require(set(terms) <= set(ALL_FLOATS), "rows of float32, float16 or bfloat16")
        is_wide = all(dtype is None or dtype == FLOAT32 for dtype in vectors)
        self.require(is_wide, "its scale, bias and factors in float32")
        known = (*ALL_FLOATS, SAME, NONE)
        self.require({self.to, self.sum_to} <= set(known), f"`to` and `sum_to` in {known}")
        self.require(self.levels_to in (*LEVELS, NONE), f"`levels_to` in {(*LEVELS, NONE)}")
        self.require(self.output_count, "an output")
        self.require(self.activation in PLAIN_ACTIVATIONS, f"an activation in {PLAIN_ACTIVATIONS}")
        names = (self.to, self.sum_to, self.levels_to)
        return [dtypes[first] if n == SAME else np.dtype(n) for n in names if n != NONE]

    def _shapes(self, terms: Sequence[Dims], shapes: Sequence[Dims]) -> list[Dims]:
        residual, *vectors = self.optional(shapes)
        if self.by_position and residual is not None:
            vectors, table, residual = [*vectors, residual[1:]], residual, None
        terms = [*terms, *([] if residual is None else [residual])]
        self.require(all(map(len, terms)), "rows, and not a scalar")
        self.require(all(v is None or len(v) == 1 for v in vectors), "vectors as scale and bias")
        width = terms[0][-1]
        is_alike = all(may_equal(each[-1], width) for each in (*terms, *vectors) if each)
        self.require(is_alike, "the same last dim in all its rows and vectors")
        is_held = not isinstance(width, int) or 0 < width <= MAX_WIDTH
        self.require(is_held, f"rows of 1 to {MAX_WIDTH} elements")
        self.require(not terms[1:] or max(map(len, terms)) <= AXES + 1, f"a rank up to {AXES + 1}")
        columns = [*itertools.zip_longest(*(term[-2::-1] for term in terms), fillvalue=1)]
        for a, b in (pair for column in columns for pair in itertools.combinations(column, 2)):
            self.require(may_equal(a, b) or a == 1 or b == 1, "shapes that broadcast")
        rows = [functools.reduce(broadcast, column) for column in reversed(columns)]
        if self.by_position and self.has_residual:
            self.require(rows and len(table) == 2, "a sequence, and a table of rank 2")
            is_held = may_equal(maximum(rows[-1], table[0]), table[0])
            self.require(is_held, "no more positions than its table has")
        return [(*rows, width)] * self.output_count

    def _reference(self, total: Array, inputs: Sequence[Array]) -> list[Array]:
        residual, scale, bias, factors = self.optional(inputs)
        if self.by_position and residual is not None:
            residual = residual[: total.shape[-2]]
        with np.errstate(all="ignore"):
            y = total = total if residual is None else total + residual.astype(np.float32)
            if self.centred:
                y = y - y.mean(-1, keepdims=True)
            y = y / np.sqrt((y * y).mean(-1, keepdims=True) + np.float32(self.epsilon))
            y = y if scale is None else y * scale
            y = ACTIVATIONS[self.activation](y if bias is None else y + bias, 0)
            levels = y if factors is None else quantised(y * factors, self.levels_to)
            made = itertools.compress((y, total, levels), self._made)
            dtypes = self.output_types([array.dtype for array in inputs])
            return [array.astype(dtype) for array, dtype in zip(made, dtypes, strict=True)]

    @abc.abstractmethod
    def tiled(self, inputs: Tensors, outputs: Tensors, tiling: Tiling) -> Program: ...

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.tiled(inputs, outputs, tiling_for(int(outputs[0].shape[-1])))

    def _constants(self, inputs: Tensors, outputs: Tensors, tiling: Tiling) -> dict[str, Any]:
        """Return what rows.cuh is compiled with."""
        width, residual = int(outputs[0].shape[-1]), self.optional(inputs)[0]
        y, total, levels = self.results(outputs)
        registers = tiling.held(width) * (1 + sum(self._given)) * max(tiling.threads, 512)
        return {
            "Residual": residual.dtype if residual else FLOAT32,
            "Y": y.dtype if y else FLOAT32, "Sum": total.dtype if total else FLOAT32,
            "WIDTH": width, "PACK": tiling.pack, "LANES": tiling.lanes, "THREADS": tiling.threads,
            "CENTRED": self.centred, "ACTIVATION": number_of(self.activation),
            "HAS_RESIDUAL": self.has_residual, "HAS_SCALE": self.has_scale,
            "HAS_BIAS": self.has_bias,
            "HAS_Y": bool(y), "HAS_SUM": bool(total),
            "LEVELS": number_of_levels(self.levels_to if levels else ""),
            "EARLY": self.constant_weights and registers <= 48 << 10,
        }  # fmt: skip

    def _launch(
        self, gpu: Launcher, kernel: str, own: Sequence[Any], inputs: Tensors, outputs: Tensors
    ) -> None:
        (residual, *vectors), rows = self.optional(inputs), outputs[0].shape[:-1]
        threads, lanes = gpu.program.constants["THREADS"], gpu.program.constants["LANES"]
        of_residual = rows[-1:] if self.by_position else (residual or outputs[0]).shape[:-1]
        epilogue = struct(*vectors, *self.results(outputs), float(self.epsilon))
        blocks = -(-math.prod(rows) // (threads // lanes))
        gpu(
            kernel,
            blocks,
            threads,
            *own,
            residual,
            rows_of(of_residual),
            rows_of(rows),
            epilogue,
            pdl=True,
        )


PLAIN_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "leaky_relu")
"""Those with no parameter."""


def rows_of(shape: Sequence[int]) -> Any:
    """Return a `Rows` of rows.cuh."""
    return struct(math.prod(shape), *(*shape[::-1], *[1] * AXES)[:AXES])


def _spread(items: Sequence[T], present: Sequence[bool]) -> list[T | None]:
    remaining = iter(items)
    return [next(remaining) if is_there else None for is_there in present]
