"""A Cast from one type of integer to another, which wraps around."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, blocks
from trtbuild.shapes.feeds import Array

_TYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


@dataclass(frozen=True)
class CastIntegers(Operator):
    to: str = "int32"

    family = "cast"

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        self.require(len(dtypes) == 1 and {dtypes[0].name, self.to} <= {*_TYPES}, "integers")
        return [np.dtype(self.to)]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        return [shapes[0]]

    def reference(self, *inputs: Array) -> list[Array]:
        return [inputs[0].astype(self.to)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        x, y = inputs[0].dtype, outputs[0].dtype
        return Program.of("cast/integers.cu", FROM=x.itemsize, TO=y.itemsize, SIGNED=x.kind == "i")

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        size = inputs[0].size
        gpu("cast_integers", blocks(size), 256, *inputs, *outputs, size)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        bits = random.integers(-(2**63), 2**63 - 1, (19, 111))
        for source, to in (
            ("int32", "int64"),
            ("int64", "int32"),
            ("int16", "int32"),
            ("uint32", "int64"),
            ("int32", "uint16"),
        ):
            yield cls(to), [bits.astype(source)]
