from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.alarms import bad_data
from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.norm.rows import BFLOAT16, NONE, SAME, RowOperator, T, rows_of
from trtbuild.plugins.norm.tiling import Tiling
from trtbuild.plugins.spec import INT32, INT64, Dims, DType, Tensors
from trtbuild.shapes.feeds import Array

MOST_TABLES = 3
_OUT_OF_RANGE = "an id is out of range for its embedding table"


@dataclass(frozen=True)
class Embedding(RowOperator):
    """The sum of lookups in tables, and its norm. Its own inputs are ids and a table, in pairs."""

    gains: tuple[float, ...] = (1.0,)
    """What each table's rows are multiplied by."""

    @property
    def own_inputs(self) -> int:
        return 2 * len(self.gains)

    def pairs(self, inputs: Sequence[T]) -> list[tuple[T, T]]:
        return [(inputs[n], inputs[n + 1]) for n in range(0, self.own_inputs, 2)]

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return [*range(1, self.own_inputs, 2), *[self.own_inputs] * self.has_residual]

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(0 < len(self.gains) <= MOST_TABLES, f"1 to {MOST_TABLES} gains")
        results = self._types(dtypes, 1)
        for ids, table in self.pairs(dtypes):
            self.require(ids in (INT32, INT64), "int32 or int64 ids")
            self.require(table == dtypes[1], "tables of one type")
        return results

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        for _, table in self.pairs(shapes):
            self.require(len(table) == 2 and table[0] != 0, "tables of rank 2, with rows")
        return self._shapes([(*ids, table[1]) for ids, table in self.pairs(shapes)], shapes)

    def reference(self, *inputs: Array) -> list[Array]:
        total = np.zeros((), np.float32)
        for (ids, table), gain in zip(self.pairs(inputs), self.gains, strict=True):
            if ids.size and not -len(table) <= ids.min() <= ids.max() < len(table):
                raise bad_data(_OUT_OF_RANGE)
            total = total + table[ids].astype(np.float32) * np.float32(gain)
        return self._reference(total, inputs)

    def tiled(self, inputs: Tensors, outputs: Tensors, tiling: Tiling) -> Program:
        ids = [ids.dtype for ids, _ in self.pairs(inputs)] + [INT32] * MOST_TABLES
        names = {f"Id{n}": ids[n] for n in range(MOST_TABLES)}
        constants: dict[str, Any] = self._constants(inputs, outputs, tiling) | names
        return Program.of(
            "norm/embedding.cu", X=inputs[1].dtype, TABLES=len(self.gains), **constants
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        lookups = [
            struct(ids, table, rows_of(ids.shape), table.shape[0], float(gain))
            for (ids, table), gain in zip(self.pairs(inputs), self.gains, strict=True)
        ]
        alarm = gpu.alarm(_OUT_OF_RANGE)
        own = *(lookups * MOST_TABLES)[:MOST_TABLES], alarm
        self._launch(gpu, "embed", own, inputs, outputs)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        def lookup(shape: tuple[int, ...], rows: int, width: int, *types: Any) -> list[Array]:
            table = random.standard_normal((rows, width)).astype(types[1])
            return [random.integers(-rows, rows, shape).astype(types[0]), table]

        plain = cls(has_residual=True, by_position=True, to=NONE, sum_to="float32", gains=(8.0,))
        yield plain, [*lookup((2, 5), 7, 19, INT32, BFLOAT16), random.random((9, 19), np.float32)]
        parts = ((3, 19), 111, INT64), ((1, 19), 19, INT32), ((3, 1), 2, INT64)
        own = [x for shape, rows, ids in parts for x in lookup(shape, rows, 136, ids, np.float16)]
        bert = cls(has_scale=True, has_bias=True, sum_to=SAME, gains=(1.0, 0.5, 1.0))
        yield bert, [*own, *random.standard_normal((2, 136), np.float32)]
