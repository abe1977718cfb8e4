"""What the quantised Linear and Conv share: an epilogue, a reference and their kernels."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from trtbuild.plugins.activations import ACTIVATIONS, number_of
from trtbuild.plugins.arguments import Argument, struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.levels import LEVELS, as_floats, number_of_levels, quantised
from trtbuild.plugins.quantised import tiling
from trtbuild.plugins.quantised.rounding import fused_multiply_add
from trtbuild.plugins.quantised.tiling import Sizes, Tiling, up
from trtbuild.plugins.spec import FLOAT32, Dims, DType, Operator, Tensor, Tensors, may_match
from trtbuild.plugins.traced import usual
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape

RESIDUALS = ("none", "before", "after")
HALF = np.dtype(np.float16)
DEEPEST = 1 << 16
"""So many products of 8-bit integers cannot overflow an int32."""
_DEEPEST_FP8 = 1024
"""wgmma's own accumulators lose 1.3% of so many terms of one sign, and more of more."""
_EXACT_DEPTH = 512
"""So many products of 8-bit integers add up exactly in FP32."""


@dataclass(frozen=True)
class Product(Operator):
    """From x, weights, scales, bias, [residual] and [factors] to FP16, levels or both.

    The first two are levels, with their channels last. A sum is multiplied by its scale.
    """

    activation: str = "identity"
    alpha: float = 0.0
    gated: bool = False
    """Whether the activation of the first half of the sums multiplies the second half."""
    residual: str = "none"
    """Whether it is added before or after the activation. It is FP16 or levels."""
    residual_scale: float = 1.0
    levels: str = ""
    """The type of a last output, which is nearest to `result * factors + zero_point`."""
    zero_point: int = 0
    keeps_floats: bool = True

    family = "quantised"

    @property
    def output_count(self) -> int:  # type: ignore[override]
        return self.keeps_floats + bool(self.levels)

    @abc.abstractmethod
    def places(self, x: Dims, weights: Dims) -> Dims:
        """Return the result's shape, less its channels."""

    @abc.abstractmethod
    def rows(self, x: Array, weights: Array) -> Iterator[Array]:
        """Yield, for each tap, the input's rows that it meets."""

    @abc.abstractmethod
    def geometry(
        self, x: Sequence[int], weights: Sequence[int], out: Sequence[int]
    ) -> list[object]:
        """Return the `Axis` structs of problem.cuh."""

    def pixels(self, x: Tensor, window: Sequence[int], tile: Sequence[int]) -> Argument | None:
        """Return the im2col map of its input, unless that is a plain matrix."""
        return None

    def suits_tma(self, weights: Sequence[int]) -> bool:
        return True

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(self.activation in ACTIVATIONS, f"an activation in {', '.join(ACTIVATIONS)}")
        self.require(self.residual in RESIDUALS, f"a residual in {', '.join(RESIDUALS)}")
        is_valid = self.levels in LEVELS or (self.keeps_floats and not self.levels)
        self.require(is_valid, f"levels in {', '.join(LEVELS)}, or else to keep its floats")
        count = 4 + (added := self.residual != "none") + bool(self.levels)
        self.require(len(dtypes) == count, f"{count} inputs")
        x, weights = (dtype.name for dtype in dtypes[:2])
        self.require(
            x in LEVELS and weights == x.removeprefix("u"),
            "int8 or uint8 with int8 weights, or float8_e4m3fn for both",
        )
        vectors = {*dtypes[2:4], *dtypes[4 + added :]}
        self.require(vectors == {FLOAT32}, "float32 scales, bias and factors")
        is_typed = not added or dtypes[4].name in ("float16", *LEVELS)
        self.require(is_typed, "a residual in float16 or levels")
        return [HALF] * self.keeps_floats + ([LEVELS[self.levels]] if self.levels else [])

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        x, weights, *rest = shapes
        places = self.places(x, weights)
        width, step = weights[0] // (1 + self.gated), 16 if self.levels else 8
        self.require(0 not in (x[-1], width), "channels, and a result with channels")
        whole = x[-1] // 16 * 16, width // step * step * (1 + self.gated)
        self.require(may_match(x[-1:], weights[-1:]), "weights that suit its input")
        self.require(
            may_match(whole, (x[-1], weights[0])),
            f"channels in multiples of 16, and a width in multiples of {step}",
        )
        out, added = (*places, width), self.residual != "none"
        if added:  # It may be a view of another rank.
            rest[2] = (math.prod(rest[2][:-1]), *rest[2][-1:])
        matrix = math.prod(places), width
        wanted: list[Dims] = [weights[:1], weights[:1], *[matrix] * added, (width,)]
        depth = math.prod(weights[1:])
        self.require(not isinstance(depth, int) or depth <= DEEPEST, f"sums of at most {DEEPEST:,}")
        self.require(
            all(map(may_match, rest, wanted)),
            "a scale, a bias and a factor for each channel, and a residual like its result",
        )
        return [out] * self.output_count

    def reference(self, *inputs: Array) -> list[Array]:
        x, weights, scales, bias, *rest = inputs
        taps = as_floats(weights).reshape(len(weights), -1, weights.shape[-1])
        shape = cast(Shape, (*self.places(x.shape, weights.shape), len(weights)))
        sums = np.zeros(shape, np.float64).reshape(-1, len(weights))
        for tap, rows in enumerate(self.rows(as_floats(x), weights)):
            for span in (np.s_[k : k + _EXACT_DEPTH] for k in range(0, x.shape[-1], _EXACT_DEPTH)):
                sums += rows[:, span] @ taps[:, tap, span].T
        y = fused_multiply_add(sums.astype(np.float32).reshape(shape), scales, bias)
        y, *values = np.split(y, 1 + self.gated, -1)
        if self.residual == "before":
            y = fused_multiply_add(as_floats(rest[0]).reshape(y.shape), self.residual_scale, y)
        y = math.prod(values, start=ACTIVATIONS[self.activation](y, self.alpha))
        if self.residual == "after":
            y = fused_multiply_add(as_floats(rest[0]).reshape(y.shape), self.residual_scale, y)
        results = [y.astype(HALF)] if self.keeps_floats else []
        if self.levels:
            results.append(quantised(fused_multiply_add(y, rest[-1], self.zero_point), self.levels))
        return results

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self._program("ampere", inputs)

    def _added(self, inputs: Tensors) -> str:
        """Return the type of its residual, if that is levels."""
        name = inputs[4].dtype.name if self.residual != "none" else ""
        return name if name in LEVELS else ""

    def _program(self, name: str, inputs: Tensors, oldest: int = 75, **tile: int) -> Program:
        kinds = {"GIVEN": inputs[0].dtype.name, "ADDED": self._added(inputs), "LEVELS": self.levels}
        return Program.of(
            f"quantised/{name}.cu",
            oldest=oldest,
            headers="",
            ACTIVATION=number_of(self.activation),
            IS_GATED=self.gated,
            RESIDUAL=RESIDUALS.index(self.residual),
            HAS_ZERO_POINT=bool(self.zero_point),
            HAS_FLOATS=self.keeps_floats,
            **{key: number_of_levels(kind) for key, kind in kinds.items()},
            **tile,
        )

    def sizes(self, inputs: Tensors, outputs: Tensors) -> Sizes:
        rows, weights = math.prod(outputs[0].shape[:-1]), [*map(usual, inputs[1].shape)]
        added, has_residual = bool(self._added(inputs)), self.residual != "none"
        staged = 2 * (self.keeps_floats or has_residual > added) + (bool(self.levels) or added)
        taps = math.prod(weights[1:-1])
        promotes = inputs[1].dtype.kind != "i" and taps * weights[-1] > _DEEPEST_FP8
        sizes = max(usual(rows), 1), weights[0], weights[-1], taps
        return Sizes(*sizes, self.gated, staged, promotes)

    def tiled(self, inputs: Tensors, it: Tiling, sizes: Sizes, processors: int) -> Program:
        tile = {"GROUPS": it.groups, "BLOCKS": it.blocks, "TEAMS": it.teams, "COLUMNS": it.columns}
        tile |= {"DEPTH": sizes.depth, "THREADS": it.threads(sizes), "PROMOTES": sizes.promotes}
        program = self._program("hopper", inputs, 90, **tile)
        stages = it.stages(sizes, processors)
        shared = it.shared_bytes(sizes, stages)
        return program.launched(rows=it.rows, stages=stages, shared=shared, crowd=it.crowd)

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        sizes, processors = self.sizes(inputs, outputs), usual(device.processors)
        is_aligned = not self._added(inputs) or outputs[0].shape[-1] % 16 == 0
        is_suited = device.architecture == 90 and is_aligned and self.suits_tma(inputs[1].shape)
        best = tiling.best(sizes, processors) if is_suited else ()
        found = (self.tiled(inputs, it, sizes, processors) for it in best)
        return [*found, self.program(inputs, outputs)]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        """Return a key that all with as many tiles of 64 rows share, or within a tenth."""
        sizes = self.sizes(inputs, outputs)
        epilogue = self.activation, self.residual, self.levels, self.keeps_floats
        return round(8 * math.log2(up(sizes.rows, 64))), sizes[1:], inputs[0].dtype.name, epilogue

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (x, weights, scales, bias, *rest), out, given = inputs, outputs[0], gpu.program.constants
        rows, width = math.prod(out.shape[:-1]), out.shape[-1]
        residual = rest[0] if self.residual != "none" else out
        problem = struct(
            *(x, weights, scales, bias, inputs[-1], residual, out, outputs[-1]),
            *(rows, x.shape[-1], width, *self.geometry(x.shape, weights.shape, out.shape)),
            *map(float, (self.alpha, self.residual_scale, self.zero_point)),
        )
        if not rows:
            return None
        if "GROUPS" not in given:
            blocks = up(rows, 128) * up(width, 64 >> self.gated)
            return gpu("multiply", blocks, 128, problem, pdl=True)

        wide, tile = given["COLUMNS"] >> self.gated, (given["DEPTH"] // 2, given["rows"])
        pixels = self.pixels(x, weights.shape[1:-1], tile)
        maps = [
            pixels or _matrix(x, rows, x.shape[-1], tile),
            _matrix(weights, weights.shape[0], math.prod(weights.shape[1:]), (tile[0], wide)),
        ]
        for tensor in (residual, out, outputs[-1]):
            size = tensor.dtype.itemsize
            maps.append(_matrix(tensor, rows, width * size, (math.gcd(wide * size, 128) // 2, 16)))
        return gpu(
            "multiply",
            min(up(rows, given["rows"]) * up(width, wide), gpu.processors * given["crowd"]),
            given["THREADS"],
            *(problem, *maps, pixels is None, given["stages"]),
            shared=given["shared"],
            pdl=True,
        )

    def example(
        self,
        random: np.random.Generator,
        x: Sequence[int],
        weights: Sequence[int],
        kind: str = "int8",
        added: str = "float16",
    ) -> list[Array]:
        """Return inputs whose results are about 1 in size. `kind` and `added` are types."""

        def noise(shape: Dims, name: str) -> Array:
            steps = 40 * random.standard_normal(shape, np.float32)  # type: ignore[arg-type]
            return quantised(steps, name) if name in LEVELS else (steps / 40).astype(name)

        count, width = weights[0], weights[0] // (1 + self.gated)
        scales = random.uniform(0.5, 1, count) / (1600 * math.sqrt(math.prod(weights[1:])))
        arrays = [noise(x, kind), noise(weights, kind.removeprefix("u")), scales.astype("f")]
        arrays.append(noise([count], "float32"))
        if self.residual != "none":
            arrays.append(noise([*self.places(x, weights), width], added))
        return arrays + [random.uniform(20, 60, width).astype("f")] * bool(self.levels)


def _matrix(tensor: Tensor, rows: int, row_bytes: int, tile: Sequence[int]) -> Argument:
    """Return a map of pairs of bytes."""
    return Launcher.tensor_map(tensor.pointer, (row_bytes // 2, rows), (row_bytes // 2,), tile)
