"""A chain of elementwise nodes and changes of layout, as one generated kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.elementwise.code import Code, evaluate, parse
from trtbuild.plugins.elementwise.examples import examples
from trtbuild.plugins.elementwise.interpreter import FAULT, interpret
from trtbuild.plugins.elementwise.operations import dtype_of
from trtbuild.plugins.elementwise.schedule import THREADS
from trtbuild.plugins.elementwise.source import schedules, source
from trtbuild.plugins.elementwise.statements import passed_sizes
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import Dims, DType, Operator, Tensors, may_equal, may_match
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product


@dataclass(frozen=True)
class Chain(Operator):
    """Its last input holds the values that the sizes in its code are made from."""

    code: str
    """A `Code` as JSON."""

    family = "elementwise"
    shape_input_count = 1

    def __post_init__(self) -> None:
        parse(self.code)

    @property
    def parsed(self) -> Code:
        return parse(self.code)

    @property
    def output_count(self) -> int:  # type: ignore[override]
        return len(self.parsed.outputs)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        wanted = [tensor.dtype for tensor in self.parsed.inputs]
        self.require([dtype.name for dtype in dtypes] == wanted, f"inputs of types {wanted}")
        return [dtype_of(tensor.dtype) for tensor in self.parsed.outputs]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        code, (given,) = self.parsed, values
        self.require(len(given) >= code.value_count, f"{code.value_count} sizes")
        self.require(len(shapes) == len(code.inputs), f"{len(code.inputs)} inputs")
        inputs, outputs = (
            [tuple(evaluate(dim, given) for dim in tensor.dims) for tensor in side]
            for side in (code.inputs, code.outputs)
        )
        fits = all(may_equal(evaluate(zero, given), 0) for zero in code.zeros)
        fits &= all(map(may_match, shapes, inputs))
        fits &= not any(isinstance(dim, int) and dim < 0 for dims in outputs for dim in dims)
        self.require(fits, f"shapes that fit together, which {[*shapes]} at {[*given]} do not")
        for part in code.parts:
            box = [evaluate(extent, given) for extent in part.stored_extents]
            is_full = all(may_equal(product(outputs[n]), product(box)) for n, _ in part.stores)
            is_full &= not any(isinstance(size, int) and size < 0 for size in box)
            self.require(is_full, "parts that fill their outputs")
        return [*outputs]

    def reference(self, *inputs: Array) -> list[Array]:
        return interpret(self.parsed, inputs[:-1], inputs[-1].ravel().tolist())

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return _program(self.code)

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        code, tensors = self.parsed, [*inputs, *outputs]
        values = {value: tensors[n].shape[axis] for value, (n, axis) in code.places().items()}
        sizes = [evaluate(size, values) for size in passed_sizes(code)]
        blocks = (
            plan.blocks([evaluate(extent, values) for extent in part.extents])
            for part, plan in zip(code.parts, schedules(code), strict=True)
        )
        ends = [*itertools.accumulate(blocks)]
        elements = [tensor.size for tensor in tensors]
        arguments = struct(*tensors, *elements, *sizes, 0, *ends)
        gpu("chain", ends[-1], THREADS, arguments, gpu.alarm(FAULT), pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        return ((cls(code.text()), arrays) for code, arrays in examples(random))


@functools.lru_cache(4096)
def _program(text: str) -> Program:
    return Program("elementwise/chain.cu", source(parse(text)))
