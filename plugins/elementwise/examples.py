"""Small chains: a transpose through a tile, and a lookup beside a Range."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trtbuild.plugins.elementwise.code import Code, Declared, Part, Polynomial, Step
from trtbuild.plugins.elementwise.operations import INDEX
from trtbuild.shapes.feeds import Array

_ROWS: Polynomial = ((1, 0),)


def _of(size: int) -> Polynomial:
    return ((size,),)


def _transpose() -> Code:
    """Return the code for `Tanh(x.T)`, from float32[rows, 111] to float16."""
    steps = (
        Step("Axis", INDEX, (), 0), Step("Axis", INDEX, (), 1), Step("Constant", INDEX, (), 111),
        Step("Mul", INDEX, (1, 2)), Step("Add", INDEX, (3, 0)), Step("Constant", "bool", (), 1),
        Step("Load", "float32", (4, 5), 0), Step("Tanh", "float16", (6,)),
    )  # fmt: skip
    x, y = Declared("float32", (_ROWS, _of(111))), Declared("float16", (_of(111), _ROWS))
    return Code((x,), (y,), (Part(y.dims, steps, ((0, 7),)),))


def _lookup() -> Code:
    """Return the code for `table[ids]`, from float16[7, 24], and for `Range(rows) < 5`."""
    rows = (
        Step("Axis", INDEX, (), 0), Step("Constant", "bool", (), 1), Step("Load", INDEX, (0, 1), 0),
        Step("Constant", INDEX, (), 7), Step("Less", INDEX, (2, 3)), Step("Check", "bool", (4,)),
        Step("Constant", INDEX, (), 24), Step("Mul", INDEX, (2, 6)), Step("Axis", INDEX, (), 1),
        Step("Add", INDEX, (7, 8)), Step("Load", "float16", (9, 5), 1),
    )  # fmt: skip
    first = Step("Axis", INDEX), Step("Constant", INDEX, (), 5), Step("Less", INDEX, (0, 1))
    return Code(
        (Declared(INDEX, (_ROWS,)), Declared("float16", (_of(7), _of(24)))),
        (Declared("float16", (_ROWS, _of(24))), Declared("bool", (_ROWS,))),
        (Part((_ROWS, _of(24)), rows, ((0, 10),)), Part((_ROWS,), first, ((1, 2),))),
    )


def examples(random: np.random.Generator) -> Iterator[tuple[Code, list[Array]]]:
    yield _transpose(), [random.standard_normal((77, 111), np.float32), np.array([77])]
    table = random.standard_normal((7, 24)).astype(np.float16)
    yield _lookup(), [random.integers(0, 7, 111, np.int32), table, np.array([111])]
