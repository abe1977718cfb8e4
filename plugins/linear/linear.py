from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from typing_extensions import Self

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.linear import tiling
from trtbuild.plugins.linear.tiling import Epilogue, Sizes, Tiling, up
from trtbuild.plugins.spec import FLOAT32, Dims, DType, Operator, Tensors, may_equal, may_match
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product

TYPES = ("float16", "bfloat16")
_TIMED = 8


def _shuffled(weights: Array) -> Array:
    """Return them in the order of problem.cuh, or back from it."""
    groups = weights.reshape(-1, 4, 4, 2, weights.shape[1])
    return groups.transpose(0, 2, 1, 3, 4).reshape(weights.shape)


def packed(weights: Sequence[Array], biases: Sequence[Array]) -> tuple[Array, Array]:
    """Return the operands of one layer, or of a gated pair, from weights [N,K] and biases [N].

    K is padded with zeros to a multiple of 8, as x must then be.
    """

    def interleaved(arrays: Sequence[Array]) -> Array:
        rows, *rest = arrays[0].shape
        padded = [np.pad(x, [(0, -rows % 32), *((0, -n % 8) for n in rest)]) for x in arrays]
        depth = padded[0].shape[1:]
        return np.stack([x.reshape(-1, 32, *depth) for x in padded], 1).reshape(-1, *depth)

    return np.ascontiguousarray(_shuffled(interleaved(weights))), interleaved(biases)


@dataclass(frozen=True)
class Linear(Operator):
    """activation(x @ weights + bias + residual), from x [...,K] and `packed` constants."""

    width: int
    activation: str = "identity"
    alpha: float = 0.0
    gated: bool = False
    """Whether the activation of one product multiplies that of another."""
    upcast: bool = False
    """Whether the result and the residual are float32."""

    family = "linear"

    @property
    def piece(self) -> int:
        """The columns of sums that make 32 of the result."""
        return 64 if self.gated else 32

    def epilogue(self, inputs: Tensors) -> Epilogue:
        return Epilogue(self.piece, sum(residual.dtype.itemsize for residual in inputs[3:]))

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.activation in ACTIVATIONS, f"an activation in {', '.join(ACTIVATIONS)}")
        takes_residual = not self.gated and self.width % 8 == 0
        self.require(
            3 <= len(dtypes) <= 3 + takes_residual,
            "3 inputs, or a residual too if it is not gated and its width is a multiple of 8",
        )
        is_typed = len(set(dtypes[:3])) == 1 and dtypes[0].name in TYPES
        self.require(is_typed, f"x, weights and a bias that are all {' or all '.join(TYPES)}")
        out = FLOAT32 if self.upcast else dtypes[0]
        self.require(all(dtype == out for dtype in dtypes[3:]), "a residual of its result's type")
        return [out]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, weights, bias, *residual = shapes
        columns = up(self.width, 32) * self.piece
        self.require(
            x and self.width > 0 and may_match(weights, (columns, x[-1])),
            "packed weights that suit its input and its width",
        )
        self.require(may_match(bias, (columns,)), "a bias for each row of its weights")
        depth = weights[1]
        self.require(may_equal(depth - depth // 8 * 8, 0) and depth != 0, "a depth in eights")
        out = (*x[:-1], self.width)
        for added in residual:
            self.require(added and may_equal(added[-1], self.width), "a residual of its width")
            rows, own = product(x[:-1]), product(added[:-1])
            if isinstance(rows, int) and isinstance(own, int):
                self.require(
                    not rows or (own and rows % own == 0), "a residual that tiles its result"
                )
        return [out]

    def exact(self, *inputs: Array, dtype: type = np.float64) -> Array:
        upcast: list[Array] = [array.astype(dtype) for array in inputs]
        x, weights, bias, *residual = upcast
        y = x.reshape(-1, x.shape[-1]) @ _shuffled(weights).T + bias
        groups = up(self.width, 32)
        y, *values = (
            part.reshape(*x.shape[:-1], 32 * groups)[..., : self.width]
            for part in np.moveaxis(y.reshape(len(y), groups, 1 + self.gated, 32), 2, 0)
        )
        if residual and y.size:
            y = (y.reshape(-1, residual[0].size) + residual[0].ravel()).reshape(y.shape)
        y = ACTIVATIONS[self.activation](y, self.alpha)
        return y * values[0] if values else y

    def reference(self, *inputs: Array) -> list[Array]:
        dtype = FLOAT32 if self.upcast else inputs[0].dtype
        return [self.exact(*inputs, dtype=np.float32).astype(dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(80, 40))[0]

    def _program(self, source: str, inputs: Tensors, oldest: int, **tile: Any) -> Program:
        dtype = inputs[0].dtype
        epilogue: dict[str, Any] = {
            "Out": FLOAT32 if self.upcast else dtype,
            "ACTIVATION": number_of(self.activation),
            "IS_GATED": self.gated,
            "HAS_RESIDUAL": len(inputs) > 3,
            "IS_RAGGED": self.width % 8 != 0,
        }
        return Program.of(f"linear/{source}.cu", oldest=oldest, T=dtype, **epilogue, **tile)

    def tiled(self, inputs: Tensors, it: Tiling, sizes: Sizes, processors: int) -> Program:
        shape = {"GROUPS": it.groups, "BLOCKS": it.blocks, "TEAMS": it.teams, "COLUMNS": it.columns}
        epilogue = self.epilogue(inputs)
        shape |= {"THREADS": it.threads(epilogue), "CROWD": it.most_crowd(epilogue)}
        program = self._program("hopper", inputs, 90, SPLIT_K=it.split_k, **shape)
        return program.launched(
            pair=it.pair, crowd=it.crowd, stages=it.stages(sizes, processors, self.piece)
        )

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        x, weights = inputs[:2]
        sizes = Sizes(max(usual(math.prod(x.shape[:-1])), 1), *map(usual, weights.shape))
        processors, oldest = usual(device.processors), 75 if x.dtype.name == "float16" else 80
        is_large = (
            2 * up(sizes.rows, 128) * up(sizes.columns, 128) >= processors and sizes.rows > 64
        )
        anywhere = self._program("ampere", inputs, oldest, BLOCKS=4 if is_large else 1)
        best = _best(sizes, processors, self.epilogue(inputs)) if device.architecture == 90 else ()
        return [*(self.tiled(inputs, it, sizes, processors) for it in best), anywhere]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        """Return a key that all with as many tiles of 64 rows share, or within a tenth."""
        tiles = up(max(math.prod(inputs[0].shape[:-1]), 1), 64)
        operands = inputs[1].shape, inputs[1].dtype.name, len(inputs)
        return round(8 * math.log2(tiles)), *operands, repr(self)

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [tiling.MOST_PARTS * 32 * 128 * 4]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, weights, bias, *rest), (out,), given = inputs, outputs, gpu.program.constants
        sizes = rows, columns, depth = Sizes(math.prod(x.shape[:-1]), *weights.shape)
        if not rows:
            return
        residual = rest[0] if rest else out
        problem = struct(
            *(x, weights, bias, residual, out, rows, depth, columns, self.width),
            *(math.prod(residual.shape[:-1]), float(self.alpha)),
        )
        if "GROUPS" not in given:
            height = 32 * given["BLOCKS"]
            tiles = up(rows, height) * up(columns, 128)
            room = min(gpu.processors, tiling.MOST_PARTS) // tiles if height == 32 else 1
            split_k = max(min(room, depth // 128, 16), 1)
            shared = 3 * 64 * (height + 128)
            gpu("linear", (tiles, split_k), 128, problem, *scratch, shared=shared, pdl=True)
            if split_k > 1:
                gpu("join", tiles, 128, problem, *scratch, split_k, pdl=True)
            return
        names = "GROUPS", "BLOCKS", "TEAMS", "COLUMNS", "SPLIT_K", "pair", "crowd"
        it = Tiling(*(given[name] for name in names))
        tiles, resident = it.tiles(sizes), gpu.processors * it.crowd // it.pair * it.pair
        gpu(
            "linear",
            tiles * it.split_k if it.split_k > 1 else min(tiles, resident),
            given["THREADS"],
            problem,
            gpu.tensor_map(x.pointer, (depth, rows), (depth,), (64, it.rows)),
            gpu.tensor_map(
                weights.pointer, (depth, columns), (depth,), (64, it.columns // it.pair)
            ),
            *(given["stages"], it.pair),
            shared=it.shared_bytes(given["stages"], self.piece),
            pdl=True,
            cluster=it.split_k * it.pair,
        )

    def example(
        self, random: np.random.Generator, x: Sequence[int], residual: Sequence[int], dtype: Any
    ) -> list[Array]:
        """Return inputs of those shapes, with no residual if its shape is empty."""
        count = 1 + self.gated
        weights = random.standard_normal((count, self.width, x[-1]), np.float32) / math.sqrt(x[-1])
        operands = packed([*weights], [*random.standard_normal((count, self.width))])
        arrays = [a.astype(dtype) for a in (random.standard_normal(x, np.float32), *operands)]
        added = (
            random.standard_normal(residual).astype(FLOAT32 if self.upcast else dtype)
            if residual
            else None
        )
        return arrays if added is None else [*arrays, added]

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        for operator, x, residual, dtype in (
            (cls(200, "gelu"), (3, 67, 136), (67, 200), np.float16),
            (cls(75, "silu", gated=True), (5, 1032), (), ml_dtypes.bfloat16),
            (cls(24, upcast=True), (131, 8), (131, 24), np.float16),
        ):
            yield operator, operator.example(random, x, residual, dtype)


@functools.lru_cache(1024)
def _best(sizes: Sizes, processors: int, epilogue: Epilogue) -> tuple[Tiling, ...]:
    found = tiling.tilings(sizes, processors, epilogue)
    return tuple(sorted(found, key=lambda it: tiling.microseconds(it, sizes, processors))[:_TIMED])
