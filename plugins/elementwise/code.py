"""A chain's code: plain data, which is checked before anything reads it.

Sizes are polynomials in the values of the operator's shape input. Each part runs its steps once
for each point of a box, and stores some of them to outputs that hold the box in row-major order.
Loads and stores are held to their tensors' sizes, so no code can reach other memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trtbuild.plugins.elementwise.operations import (
    FLOATS,
    INDEX,
    OPERATIONS,
    REDUCTIONS,
    TYPES,
    dtype_of,
    held_as,
)

MOST_STEPS, MOST_TENSORS, MOST_SIZES, MOST_AXES = 4096, 96, 256, 16
Polynomial = tuple[tuple[int, ...], ...]
"""Terms, each a factor and then the numbers of the values that it multiplies."""


class Declared(NamedTuple):
    dtype: str
    dims: tuple[Polynomial, ...]


class Step(NamedTuple):
    """One of `OPERATIONS` on earlier steps, or one of these.

    | `op` | `operands` | `number` |
    |---|---|---|
    | Axis | | the axis of the box |
    | Size | | which of the code's `sizes` |
    | Constant | | an integer, or the bits of a float32 |
    | Load | an offset, and a guard without which the result is not used | the input |
    | Check | whether an index from the data is in range | |
    """

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    number: int = 0

    @property
    def result(self) -> str:
        """The type in which its result is held."""
        is_test = self.op in OPERATIONS and OPERATIONS[self.op].is_test
        return "bool" if is_test else held_as(self.dtype)


class Part(NamedTuple):
    extents: tuple[Polynomial, ...]
    steps: tuple[Step, ...]
    stores: tuple[tuple[int, int], ...]
    """Outputs, each with the step that fills it."""
    usual: tuple[int, ...]
    """The extents that it is to be fastest at."""
    loop: int = -1
    """The axis that its reductions fold, if it has any."""
    stores_loop: bool = False
    """Whether its outputs have that axis too."""

    @property
    def stored_extents(self) -> list[Polynomial]:
        return [size for n, size in enumerate(self.extents) if self.stores_loop or n != self.loop]

    def varying(self) -> set[int]:
        """Return the steps whose results change along the loop."""
        found = set[int]()
        for number, step in enumerate(self.steps):
            is_loop = (step.op, step.number) == ("Axis", self.loop)
            if is_loop or (step.op not in REDUCTIONS and not found.isdisjoint(step.operands)):
                found.add(number)
        return found


class Code(NamedTuple):
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    parts: tuple[Part, ...]
    sizes: tuple[Polynomial, ...] = ()
    zeros: tuple[Polynomial, ...] = ()
    """What must be zero for the shapes to fit together."""

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def launch_sizes(self) -> list[Polynomial]:
        return [*self.sizes, *(extent for part in self.parts for extent in part.extents)]

    @property
    def value_count(self) -> int:
        dims = [dim for tensor in (*self.inputs, *self.outputs) for dim in tensor.dims]
        return max(values_in([*dims, *self.launch_sizes, *self.zeros]), default=-1) + 1

    def places(self) -> dict[int, tuple[int, int]]:
        """Return the tensor and axis whose dim is each value, as a launch sees only shapes."""
        return {
            dim[0][1]: (number, axis)
            for number, tensor in enumerate((*self.inputs, *self.outputs))
            for axis, dim in enumerate(tensor.dims)
            if len(dim) == 1 and len(dim[0]) == 2 and dim[0][0] == 1
        }


def values_in(polynomials: Sequence[Polynomial]) -> set[int]:
    return {value for polynomial in polynomials for term in polynomial for value in term[1:]}


def evaluate(polynomial: Polynomial, values: Any) -> Any:
    return sum(math.prod((values[n] for n in term[1:]), start=term[0]) for term in polynomial)


def fixed(polynomial: Polynomial) -> int | None:
    return None if values_in([polynomial]) else int(evaluate(polynomial, ()))


@functools.lru_cache(4096)
def parse(text: str) -> Code:
    """Return the code, or raise ValueError with what is wrong in it."""
    try:
        code = msgspec.json.decode(text, type=Code)
    except msgspec.DecodeError as error:
        raise ValueError(f"its code does not parse: {error}") from error
    tensors = *code.inputs, *code.outputs
    _need(code.parts and len(tensors) <= MOST_TENSORS, f"a part, and up to {MOST_TENSORS} tensors")
    _need(all(tensor.dtype in TYPES for tensor in tensors), f"types among {', '.join(TYPES)}")
    _need(len(code.launch_sizes) <= MOST_SIZES, f"up to {MOST_SIZES} sizes")
    _need(sum(len(part.steps) for part in code.parts) <= MOST_STEPS, f"up to {MOST_STEPS} steps")
    dims = [dim for tensor in tensors for dim in tensor.dims]
    for term in (term for each in (*dims, *code.launch_sizes, *code.zeros) for term in each):
        is_sound = term and abs(term[0]) < 2**63 and all(0 <= n < MOST_SIZES for n in term[1:])
        _need(is_sound, f"a factor and values in each term, not {list(term)}")
    _need(values_in(code.launch_sizes) <= code.places().keys(), "a dim for each value that it uses")
    _need(all(abs(fixed(size) or 0) < 2**31 for size in code.launch_sizes), "sizes below 2**31")
    stored = sorted(output for part in code.parts for output, _ in part.stores)
    filled = [n for n, tensor in enumerate(code.outputs) if 0 not in map(fixed, tensor.dims)]
    _need(stored == filled, "one store for each output that is not empty")
    for part in code.parts:
        is_box = 0 < len(part.extents) <= MOST_AXES and part.stores
        _need(is_box, f"1 to {MOST_AXES} axes and a store in each part")
        _need(all((size := fixed(e)) is None or size > 0 for e in part.extents), "no empty part")
        is_usual = len(part.usual) == len(part.extents) and min(part.usual) > 0
        _need(is_usual and -1 <= part.loop < len(part.extents), "usual extents, and a loop in them")
        for number, step in enumerate(part.steps):
            _need(_is_sound(step, number, part, code), f"another step than {list(step)}")
        for output, last in part.stores:
            wanted = held_as(code.outputs[output].dtype)
            is_made = 0 <= last < len(part.steps) and part.steps[last].result == wanted
            is_made &= part.stores_loop or last not in part.varying()
            _need(is_made, f"a step of type {wanted} for output {output}")
    return code


def _is_sound(step: Step, place: int, part: Part, code: Code) -> bool:
    if step.dtype not in TYPES or not all(0 <= operand < place for operand in step.operands):
        return False
    given, number = [part.steps[operand].result for operand in step.operands], step.number
    match step.op:
        case "Axis" | "Size":
            among = part.extents if step.op == "Axis" else code.sizes
            return not given and step.dtype == INDEX and 0 <= number < len(among)
        case "Constant" if step.dtype in (*FLOATS, "bool"):
            return not given and 0 <= number < (2 if step.dtype == "bool" else 2**32)
        case "Constant":
            limits = np.iinfo(dtype_of(step.dtype))
            return not given and bool(limits.min <= number <= limits.max)
        case "Load":
            is_input = 0 <= number < len(code.inputs) and code.inputs[number].dtype == step.dtype
            return is_input and given == [INDEX, "bool"]
        case "Check":
            return given == ["bool"] == [step.dtype]
    if (known := OPERATIONS.get(step.op)) is None or len(given) != len(known.operands):
        return False
    if step.op in REDUCTIONS and part.loop < 0:
        return False
    wanted = {"t": held_as(step.dtype), "b": "bool"}
    pairs = zip(known.operands, given, strict=True)
    return step.dtype in known.types and all(wanted.get(kind, own) == own for kind, own in pairs)


def _need(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its code needs {what}")
