from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.norm.rows import BFLOAT16, NONE, SAME, RowOperator, rows_of
from trtbuild.plugins.norm.tiling import Tiling
from trtbuild.plugins.spec import Dims, DType, Tensors
from trtbuild.shapes.feeds import Array


@dataclass(frozen=True)
class Norm(RowOperator):
    """A LayerNorm or an RMS norm over the last axis of x, or of x plus a residual."""

    @property
    def own_inputs(self) -> int:
        return 1

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return range(1 + self.has_residual)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        return self._types(dtypes, 0)

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        return self._shapes(shapes[:1], shapes)

    def reference(self, *inputs: Array) -> list[Array]:
        return self._reference(inputs[0].astype(np.float32), inputs)

    def tiled(self, inputs: Tensors, outputs: Tensors, tiling: Tiling) -> Program:
        constants = self._constants(inputs, outputs, tiling)
        return Program.of("norm/norm.cu", X=inputs[0].dtype, **constants)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        x = inputs[0]
        self._launch(gpu, "norm_rows", (x, rows_of(x.shape[:-1])), inputs, outputs)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        def noise(*shape: int, dtype: DType | type = np.float32) -> Array:
            return (random.standard_normal(shape) + 0.5).astype(dtype)

        affine = cls(has_residual=True, has_scale=True, has_bias=True, constant_weights=True)
        x, residual = noise(3, 19, 88, dtype=np.float16), noise(19, 88)
        yield replace(affine, sum_to="float32"), [x, residual, noise(88), noise(88)]
        rms = cls(1e-6, False, has_scale=True, activation="silu", to="float32")
        yield rms, [noise(5, 989, dtype=BFLOAT16), noise(989)]
        yield cls(levels_to="int8"), [noise(3, 20), 30 * noise(20)]
        yield cls(to=NONE, sum_to=SAME, levels_to="float8_e4m3fn"), [noise(3, 22), noise(22) ** 5]
