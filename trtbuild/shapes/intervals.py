"""Bounds on symbolic sizes, and the simplifications that bounds allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtbuild.shapes.symbolic import SYMBOLS, Expr, Number, Size, apply, product, symbols

Interval = tuple[Any, Any]
"""The least and greatest value: numbers, or arrays with an element for each cell of a grid."""

LARGEST_DIM = 2**31 - 1
_HUGE = 2.0**80
_CELLS = 1 << 18


class Bounds:
    """The bounds of expressions, by interval arithmetic.

    Sizes that come out of float arithmetic, such as `floor(h * 800 / min(h, w))`, are not
    monotonic, so they are bounded on a fine grid over the inputs. Integer arithmetic on them is
    bounded plainly, which keeps the max of a product the product of the maxes: TensorRT wants the
    shapes at each corner of a profile to agree with one another.
    """

    def __init__(self, known: Callable[[Expr], tuple[Size, Size] | None]) -> None:
        """Take each symbol's bounds from `known`. They may be sizes themselves."""
        self._known = known
        self._intervals: dict[Expr, Interval] = {}
        self._simplified: dict[Expr, Any] = {}

    def __call__(self, size: Size) -> tuple[int, int]:
        low, high = self._interval(size)
        return int(low), int(high)

    def at_most(self, a: Size, b: Size) -> bool:
        """Return whether `a <= b` is proved."""
        return self(b - a)[0] >= 0

    def simplified(self, number: Number) -> Any:
        """Return an equal expression, without the choices that the bounds decide.

        Where `h` is at least 1, `h - max(h - 1, 0)` is 1.
        """
        if not isinstance(number, Expr) or number.op in SYMBOLS:
            return number
        if number not in self._simplified:
            self._simplified[number] = (
                sum(product(map(self.simplified, term)) for term in number.args)
                if number.op == "sum"
                else self._decided(number.op, [*map(self.simplified, number.args)])
            )
        return self._simplified[number]

    def _decided(self, op: str, args: list[Any]) -> Any:
        match op, args:
            case "min" | "max", [a, b] if self.at_most(a, b) or self.at_most(b, a):
                return a if self.at_most(a, b) == (op == "min") else b
            case "less", [a, b] if self.at_most(a + 1, b) or self.at_most(b, a):
                return int(self.at_most(a + 1, b))
            case "equal", [a, b] if a == b or self.at_most(a + 1, b) or self.at_most(b + 1, a):
                return int(a == b)
            case "broadcast", [a, b]:  # A size above 1 decides, or the two do not broadcast.
                return a if self(a)[0] > 1 else b if self(b)[0] > 1 else broadcast(a, b)
            case "where", [condition, a, b]:
                return where(condition, a, b)
            case "floordiv", [a, b] if b != 0:
                return a // b
        return apply(op, *args)

    def _interval(self, expr: Number) -> Interval:
        if not isinstance(expr, Expr):
            return float(expr), float(expr)
        if expr not in self._intervals:
            if expr.op in SYMBOLS:
                anything = (0, LARGEST_DIM) if expr.op == "dim" else (-(2**63), 2**63)
                low, high = self._known(expr) or anything
                found = self._interval(low)[0], self._interval(high)[1]
            elif expr.op == "integer" and (grid := self._grid(expr)):
                low, high = _on_grid(expr, grid)
                found = np.min(low), np.max(high)
            else:
                found = _combine(expr, self._interval)
            self._intervals[expr] = float(found[0]), float(found[1])
        return self._intervals[expr]

    def _grid(self, expr: Expr) -> dict[Expr, Interval] | None:
        spans = {symbol: self._interval(symbol) for symbol in symbols([expr])}
        if len(spans) > 9 or any(high - low >= LARGEST_DIM for low, high in spans.values()):
            return None
        cells, grid = int(_CELLS ** (1 / len(spans))), {}
        for axis, (symbol, (low, high)) in enumerate(spans.items()):
            lift = max(1 - low, 0)
            edges = np.unique(np.round(np.geomspace(low + lift, high + lift + 1, cells + 1)) - lift)
            shape = (-1, *[1] * axis)
            grid[symbol] = edges[:-1].reshape(shape), edges[1:].reshape(shape) - 1
        return grid


def _on_grid(expr: Expr, grid: Mapping[Expr, Interval]) -> Interval:
    @functools.lru_cache(None, typed=True)
    def visit(part: Number) -> Interval:
        if not isinstance(part, Expr):
            return float(part), float(part)
        return grid[part] if part in grid else _combine(part, visit)

    return visit(expr)


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)


def _times(a: Interval, b: Interval) -> Interval:
    low, high = _corners(np.multiply, a, b)
    return np.maximum(low, -_HUGE), np.minimum(high, _HUGE)


def _over(a: Interval, b: Interval) -> Interval:
    """Divide intervals. No size is divided by zero, so a divisor down to zero is only tiny."""
    low, high = _corners(np.divide, a, (np.where(b[0] == 0, 1 / _HUGE, b[0]), b[1] + (b[1] == 0)))
    crosses = (b[0] < 0) & (b[1] >= 0)
    return np.where(crosses, -_HUGE, low), np.where(crosses, _HUGE, high)


def _floor_over(a: Interval, b: Interval) -> Interval:
    low, high = _over(a, (np.where(b[0] == 0, 1, b[0]), b[1]))
    return np.floor(np.where(b[0] == 0, np.minimum(low, 0), low)), np.floor(high)


def _choose(condition: Interval, a: Interval, b: Interval) -> Interval:
    always, never = condition[0] > 0, condition[1] <= 0
    low = np.where(always, a[0], np.where(never, b[0], np.minimum(a[0], b[0])))
    return low, np.where(always, a[1], np.where(never, b[1], np.maximum(a[1], b[1])))


def _equal(a: Interval, b: Interval) -> Interval:
    return 1.0 * ((a[0] == b[1]) & (a[1] == b[0])), 1.0 * ((a[0] <= b[1]) & (b[0] <= a[1]))


def _broadcast(a: Interval, b: Interval) -> Interval:
    may_be_zero = (a[0] <= 0) | (b[0] <= 0)
    return np.where(may_be_zero, 0, np.maximum(a[0], b[0])), np.maximum(a[1], b[1])


def _monotonic(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *parts: (function(*(p[0] for p in parts)), function(*(p[1] for p in parts)))


_INTEGER: dict[str, Callable[..., Interval]] = {
    "floordiv": _floor_over,
    "min": _monotonic(np.minimum),
    "max": _monotonic(np.maximum),
    "less": lambda a, b: (1.0 * (a[1] < b[0]), 1.0 * (a[0] < b[1])),
    "equal": _equal,
    "where": _choose,
    "broadcast": _broadcast,
    "integer": _monotonic(np.trunc),
}
_FLOAT: dict[str, Callable[..., Interval]] = {
    "real": lambda a: a,
    "fadd": _monotonic(np.add),
    "fsub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "fmul": _times,
    "fdiv": _over,
    "fmin": _monotonic(np.minimum),
    "fmax": _monotonic(np.maximum),
    "floor": _monotonic(np.floor),
    "ceil": _monotonic(np.ceil),
    "round": _monotonic(np.round),
}


def _combine(expr: Expr, interval: Callable[[Number], Interval]) -> Interval:
    if expr.op == "sum":
        terms = [functools.reduce(_times, map(interval, term)) for term in expr.args]
        return sum(term[0] for term in terms), sum(term[1] for term in terms)
    if expr.op in _INTEGER:
        return _INTEGER[expr.op](*map(interval, expr.args))
    low, high = (np.clip(end, -_HUGE, _HUGE) for end in _FLOAT[expr.op](*map(interval, expr.args)))
    # Rounding is monotonic, so rounding the ends is exact.
    return np.float64(np.float32(low)), np.float64(np.float32(high))


def _sign(size: Size) -> tuple[int, int]:
    return Bounds(lambda symbol: None)(size)


def minimum(a: Size, b: Size) -> Size:
    for small, large in ((a, b), (b, a)):
        if _at_most(small, large):
            return small
    return Expr("min", *_ordered(a, b))


def maximum(a: Size, b: Size) -> Size:
    for small, large in ((a, b), (b, a)):
        if _at_most(small, large):
            return large
    return Expr("max", *_ordered(a, b))


def _at_most(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if isinstance(b, int) and b >= LARGEST_DIM and isinstance(a, Expr):
        return True  # Exporters write "to the end" so.
    if isinstance(a, Expr) and a.op == "min" and b in a.args:
        return True
    return _sign(b - a)[0] >= 0


def _ordered(a: Size, b: Size) -> list[Size]:
    return sorted((a, b), key=lambda size: size.serial if isinstance(size, Expr) else math.inf)


def less(a: Size, b: Size) -> Size:
    low, high = _sign(b - a)
    return 1 if low > 0 else 0 if high <= 0 else Expr("less", a, b)


def equal(a: Size, b: Size) -> Size:
    low, high = _sign(b - a)
    return 0 if low > 0 or high < 0 else 1 if low == high else Expr("equal", *_ordered(a, b))


def where(condition: Size, a: Size, b: Size) -> Size:
    if a == b or not isinstance(condition, Expr):
        return a if condition else b
    return Expr("where", condition, a, b)


def broadcast(a: Size, b: Size) -> Size:
    """Return what two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    for part, whole in ((a, b), (b, a)):
        if isinstance(whole, Expr) and whole.op == "broadcast" and part in whole.args:
            return whole
        # A table of positions cut to the input's length: a longer input would not broadcast.
        cut_to = part.args if isinstance(part, Expr) and part.op == "min" else (None, None)
        if cut_to[0] == whole and isinstance(cut_to[1], int) and cut_to[1] > 0:
            return whole
    result: Size = a if isinstance(a, int) else apply("broadcast", *_ordered(a, b))
    return result
