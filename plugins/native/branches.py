"""Run a function on sizes that have bounds and no value, once for each way through its branches.

A session traces a launcher at one shape, and again when a guard fails. A plan has no Python to do
that, so it needs every case beforehand. The bounds only rule ways out: each comparison is still a
guard, so a case is right for any shape that passes its guards.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from trtbuild.errors import InputError
from trtbuild.plugins.traced import Guards, Traced
from trtbuild.shapes.ranges import Span
from trtbuild.shapes.symbolic import SYMBOLS, Expr, Size, substitute

T = TypeVar("T")
Interval = tuple[int, int]

MOST_VALUES = 64
MOST_WAYS = 4096


class _ImpossibleError(BaseException):
    """No sizes take this way. A launcher's own `except` must not catch it."""


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] > 0 or b[1] < 0:
        return _corners(operator.floordiv, a, b)
    most = max(map(abs, a))
    return (0 if min(a[0], b[0]) >= 0 else -most), most


_INTERVALS: dict[str, Callable[..., Interval]] = {
    "floordiv": _quotient,
    "min": functools.partial(_corners, min),
    "max": functools.partial(_corners, max),
    "broadcast": lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
    "isqrt": lambda a: (math.isqrt(max(a[0], 0)), math.isqrt(max(a[1], 0))),
    "less": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "equal": lambda a, b: (int(len({*a, *b}) == 1), int(a[0] <= b[1] and b[0] <= a[1])),
}


@functools.lru_cache(4096)
def _scaled(total: Expr) -> tuple[int, Expr, int]:
    """Return a sum as `factor * part + constant`, so that `a < b` tells of `2 * b - 2 * a` too."""
    constant = sum(term[0] for term in total.args if not term[1:])
    factors = [term[0] for term in total.args if term[1:]]
    factor = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
    part = (total - constant) // factor
    assert isinstance(part, Expr)
    return factor, part, constant


class Way:
    """One way through the branches, and what taking it shows of the sizes."""

    def __init__(self, spans: Mapping[Expr, Span], choices: tuple[bool, ...]) -> None:
        self.spans, self.guards = spans, Guards()
        self.others: list[tuple[bool, ...]] = []
        """The choices that lead to each way that parts from this one."""
        self._known = {symbol: (span.min, span.max) for symbol, span in spans.items()}
        self._replayed, self._taken = iter(choices), list[bool]()

    def size(self, expr: Size, *, is_address: bool = False) -> Any:
        return expr if isinstance(expr, int) else Ranged(expr, self, is_address)

    def interval(self, size: Size) -> Interval:
        """Return bounds in exact integers, which `Bounds` would round, and could not narrow."""
        if isinstance(size, int):
            return size, size
        if size.op in SYMBOLS:
            return self._known[size]
        if size.op == "sum" and (scaled := _scaled(size))[1] is not size:
            low, high = sorted(scaled[0] * end + scaled[2] for end in self.interval(scaled[1]))
        elif size.op == "sum":
            times = functools.partial(_corners, operator.mul)
            terms = [functools.reduce(times, map(self.interval, term)) for term in size.args]
            low, high = map(sum, zip(*terms, strict=True))
        else:
            low, high = _INTERVALS[size.op](*map(self.interval, size.args))
        least, most = self._known.get(size, (low, high))
        return max(low, least), min(high, most)

    def holds(self, condition: Expr) -> bool:
        """Decide a comparison, and note the other way if there is one."""
        low, high = self.interval(condition)
        if low > high:
            raise _ImpossibleError
        choice = bool(low) if low == high else next(self._replayed, None)
        if choice is None:
            self.others.append((*self._taken, False))
            choice = True
        self.guards[condition] = int(choice)
        if low < high:
            self._taken.append(choice)
            self._narrow(condition, int(choice), int(choice))
        return choice

    def _narrow(self, size: Expr, least: int, most: int) -> None:
        low, high = self.interval(size)
        low, high = self._known[size] = max(low, least), min(high, most)
        if low > high:
            raise _ImpossibleError
        if size.op in ("less", "equal") and low == high and size.args[0] == 0:
            first, last = self.interval(other := size.args[1])
            if size.op == "less":
                self._narrow(other, *((1, last) if low else (first, 0)))
            else:
                self._narrow(other, *((0, 0) if low else (first or 1, last or -1)))
        elif size.op == "sum" and _scaled(size)[1] is not size:
            factor, part, constant = _scaled(size)
            low, high = (low - constant, high - constant)[:: 1 if factor > 0 else -1]
            self._narrow(part, -(-low // factor), high // factor)


def _is_whole(number: Any) -> bool:
    return isinstance(number, Traced | int | np.integer)


def _expr(number: Any) -> Size:
    return number.expr if isinstance(number, Traced) else int(number)


def _exactly(function: Callable[..., Any], reflected: bool = False) -> Any:
    """Return a method that takes a way for each value."""
    return lambda self, *other: function(*(int(self), *other)[:: -1 if reflected else 1])


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Ranged, other: Any) -> Any:
        if not _is_whole(other):
            return _exactly(function, reflected)(self, other)
        is_address = self.value is None or getattr(other, "value", 0) is None
        made = function(*(self.expr, _expr(other))[:: -1 if reflected else 1])
        return self.way.size(made, is_address=is_address)

    return method


def _comparison(function: Callable[[Any, Any], Any], op: str, sign: int, slack: int = 0) -> Any:
    def method(self: Ranged, other: Any) -> Any:
        if not _is_whole(other):
            is_number = isinstance(other, float | np.floating)
            return function(int(self), other) if is_number else NotImplemented
        excess = (self.expr - _expr(other)) * sign + slack
        if isinstance(excess, int):
            return excess > 0 if op == "less" else excess == 0
        return self.way.size(Expr(op, 0, excess))

    return method


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b


class Ranged(Traced):
    """A size or an address. A comparison is a size too, 0 or 1, until something branches on it."""

    def __init__(self, expr: Expr, way: Way, is_address: bool) -> None:
        super().__init__(expr, None if is_address else 0, way.guards)
        self.way = way

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for an int, so that the checks that an operator keeps for known sizes are made."""
        return int

    def _made(self, expr: Size, value: int | None) -> Any:
        return self.way.size(expr)

    def usual(self) -> int:
        return int(substitute(self.expr, lambda symbol: self.way.spans[symbol].opt))

    def __bool__(self) -> bool:
        assert isinstance(self.expr, Expr)
        if self.expr.op in ("less", "equal"):
            return self.way.holds(self.expr)
        return not self.way.holds(Expr("equal", 0, self.expr))

    def __index__(self) -> int:
        low, high = self.way.interval(self.expr)
        if self.value is None:
            raise TypeError("it needs the value of an address")
        if high - low >= MOST_VALUES:
            raise TypeError(f"it needs the value of {self.expr}, which may be {low} to {high}")
        for number in range(low, high + 1):
            if self == number:
                return number
        raise _ImpossibleError

    def __ne__(self, other: object) -> Any:
        return 1 - (self == other)

    def __abs__(self) -> Any:
        return max(self, -self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __repr__(self) -> str:
        return repr(self.expr)

    def __format__(self, spec: str) -> str:
        return repr(self)

    __eq__ = _comparison(operator.eq, "equal", 1)
    __gt__, __ge__ = _comparison(operator.gt, "less", 1), _comparison(operator.ge, "less", 1, 1)
    __lt__, __le__ = _comparison(operator.lt, "less", -1), _comparison(operator.le, "less", -1, 1)
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(_remainder), _arithmetic(_remainder, True)
    __truediv__, __rtruediv__ = _exactly(operator.truediv), _exactly(operator.truediv, True)
    __pow__, __rpow__ = _exactly(operator.pow), _exactly(operator.pow, True)
    __lshift__, __rlshift__ = _exactly(operator.lshift), _exactly(operator.lshift, True)
    __rshift__, __rrshift__ = _exactly(operator.rshift), _exactly(operator.rshift, True)
    __and__ = __rand__ = _exactly(operator.and_)
    __or__ = __ror__ = _exactly(operator.or_)
    __hash__, bit_length = _exactly(hash), _exactly(int.bit_length)


def each_way(
    spans: Mapping[Expr, Span], function: Callable[[Way], T]
) -> Iterator[tuple[Guards, T | InputError]]:
    """Yield each way's guards, with what `function` returns there or the refusal that it raises."""
    pending, count = [tuple[bool, ...]()], 0
    while pending:
        if (count := count + 1) > MOST_WAYS:
            raise TypeError(f"there are more than {MOST_WAYS} ways through its branches")
        way = Way(spans, pending.pop())
        try:
            yield way.guards, function(way)
        except InputError as refusal:
            yield way.guards, refusal
        except _ImpossibleError:
            pass
        pending += way.others
