"""Sizes and addresses that record what a launcher computes from them.

Arithmetic makes an expression. A comparison takes the way that one real shape takes, and records a
guard, so that the result is used only for shapes that take the same way. Any other use of a size
guards its exact value. An address has no value yet, so any other use of one is a TypeError.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.shapes.symbolic import Expr, Size, apply

Guards = dict[Expr, int]
"""Expressions, each with the value that it must have."""


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, Traced | int | np.integer):
            return function(*(int(self), other)[:: -1 if reflected else 1])
        a, b = map(self._like, (other, self) if reflected else (self, other))
        value = None if a.value is None or b.value is None else function(a.value, b.value)
        return self._made(function(a.expr, b.expr), value)

    return method


class Traced:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, expr: Size, value: int | None, guards: Guards) -> None:
        self.expr, self.value, self._guards = expr, value, guards

    def _like(self, number: Any) -> Traced:
        return number if isinstance(number, Traced) else Traced(int(number), int(number), {})

    def _made(self, expr: Size, value: int | None) -> Any:
        return expr if isinstance(expr, int) else Traced(expr, value, self._guards)

    def _holds(self, kind: str, left: Any, right: Any) -> bool:
        if not all(isinstance(x, Traced | int | np.integer) for x in (left, right)):
            return bool(apply(kind, *(int(x) if x is self else x for x in (left, right))))
        a, b = self._like(left), self._like(right)
        if a.value is None or b.value is None:
            raise TypeError("it compares an address")
        return bool(int(self._made(apply(kind, a.expr, b.expr), apply(kind, a.value, b.value))))

    def __index__(self) -> int:
        if self.value is None or isinstance(self.expr, int):
            raise TypeError("it needs the value of an address")
        return self._guards.setdefault(self.expr, self.value)

    def usual(self) -> int:
        return int(self)

    def __eq__(self, other: object) -> bool:
        return self._holds("equal", self, other)

    def __lt__(self, other: Any) -> bool:
        return self._holds("less", self, other)

    def __gt__(self, other: Any) -> bool:
        return self._holds("less", other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __or__(self, other: Any) -> int:
        return int(self) | int(other)

    __ror__ = __or__
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)

    def __repr__(self) -> str:
        return str(int(self))


def usual(size: Any) -> Any:
    """Return a size for a choice that changes only the speed. In a native plugin, it is at opt."""
    return size.usual() if isinstance(size, Traced) else size


def isqrt(size: Any) -> Any:
    """Return `math.isqrt` of a size, traced or not."""
    if isinstance(size, Traced) and size.value is not None:
        return size._made(apply("isqrt", size.expr), math.isqrt(size.value))
    return math.isqrt(size)
