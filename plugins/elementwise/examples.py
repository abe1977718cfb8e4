"""Small chains: a transpose through a tile, a lookup beside a Range, and a reduction."""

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
    return Code((x,), (y,), (Part(y.dims, steps, ((0, 7),), (111, 77)),))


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
        (
            Part((_ROWS, _of(24)), rows, ((0, 10),), (111, 24)),
            Part((_ROWS,), first, ((1, 2),), (111,)),
        ),
    )


def _centring() -> Code:
    """Return the code for `x - x.max(axis=1)`, on float32[rows, 333]."""
    steps = (
        Step("Axis", INDEX, (), 0), Step("Axis", INDEX, (), 1), Step("Constant", INDEX, (), 333),
        Step("Mul", INDEX, (0, 2)), Step("Add", INDEX, (3, 1)), Step("Constant", "bool", (), 1),
        Step("Load", "float32", (4, 5), 0), Step("ReduceMax", "float32", (6,)),
        Step("Sub", "float32", (6, 7)),
    )  # fmt: skip
    x = Declared("float32", (_ROWS, _of(333)))
    return Code((x,), (x,), (Part(x.dims, steps, ((0, 8),), (19, 333), 1, stores_loop=True),))


def examples(random: np.random.Generator) -> Iterator[tuple[Code, list[Array]]]:
    yield _transpose(), [random.standard_normal((77, 111), np.float32), np.array([77])]
    table = random.standard_normal((7, 24)).astype(np.float16)
    yield _lookup(), [random.integers(0, 7, 111, np.int32), table, np.array([111])]
    yield _centring(), [random.standard_normal((19, 333), np.float32), np.array([19])]
