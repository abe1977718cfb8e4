"""Sizes as expressions in the dims of a model's inputs.

Integer arithmetic is kept as a polynomial, so `h + (p - h)` is `p`. Float arithmetic rounds to
FP32 at each step, as the graph does. Equal expressions are the same object.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Terms = Counter[tuple["Expr", ...]]


class Expr:
    __slots__ = ("__weakref__", "args", "op", "serial")
    op: str
    args: tuple[Any, ...]
    serial: int

    def __new__(cls, op: str, *args: Any) -> Expr:
        """Intern an expression. `dim` and `value` take a name and an index; `sum`, terms."""
        key = op, args, tuple(map(type, args))
        with _lock:
            found = _made.get(key)
            if found is None:
                found = _made[key] = super().__new__(cls)
                found.op, found.args, found.serial = op, args, next(_serials)
        return found

    def __add__(self, other: Size) -> Size:
        terms = _terms(self)
        terms.update(_terms(other))
        return _sum(terms)

    def __mul__(self, other: Size) -> Size:
        terms = Terms()
        for (a, m), (b, n) in itertools.product(_terms(self).items(), _terms(other).items()):
            terms[tuple(sorted(a + b, key=_serial))] += m * n
        return _sum(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)

    def __repr__(self) -> str:
        if self.op in SYMBOLS:
            return f"{self.args[0]}[{self.args[1]}]"
        if self.op == "sum":
            terms = (
                "*".join(map(str, term[len(term) > 1 and term[0] == 1 :])) for term in self.args
            )
            return " + ".join(terms)
        return f"{self.op}({', '.join(map(str, self.args))})"


Size = int | Expr
Number = int | float | Expr

SYMBOLS = ("dim", "value")
_made: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_serials = itertools.count()
_serial = operator.attrgetter("serial")


def _rounded(function: Callable[..., Any]) -> Callable[..., float]:
    def compute(*numbers: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float32, numbers)))

    return compute


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "isqrt": math.isqrt,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(a == b),
    "where": lambda condition, a, b: a if condition else b,
    "broadcast": lambda a, b: b if a == 1 else a,
    "integer": lambda a: int(a) if math.isfinite(a) else 0,
    "real": _rounded(operator.pos),
    "fadd": _rounded(operator.add),
    "fsub": _rounded(operator.sub),
    "fmul": _rounded(operator.mul),
    "fdiv": _rounded(operator.truediv),
    "fmin": _rounded(min),
    "fmax": _rounded(max),
    "floor": _rounded(np.floor),
    "ceil": _rounded(np.ceil),
    "round": _rounded(np.round),
}


def apply(op: str, *args: Number) -> Any:
    """Apply one of `FUNCTIONS`, working it out now if it can be."""
    if not any(isinstance(arg, Expr) for arg in args):
        return FUNCTIONS[op](*args)
    return Expr(op, *args)


def _terms(size: Size) -> Terms:
    if not isinstance(size, Expr):
        return Terms({(): size})
    if size.op == "sum":
        return Terms({tuple(atoms): factor for factor, *atoms in size.args})
    return Terms({(size,): 1})


def linear_terms(size: Size) -> tuple[dict[Expr, int], int] | None:
    """Return the factor of each part, and the constant, unless parts are multiplied together."""
    terms = _terms(size)
    constant = terms.pop((), 0)
    is_linear = all(len(atoms) == 1 for atoms in terms)
    return ({atoms[0]: factor for atoms, factor in terms.items()}, constant) if is_linear else None


def _sum(terms: Terms) -> Size:
    order = sorted(filter(terms.__getitem__, terms), key=lambda atoms: [*map(_serial, atoms)])
    if order in ([], [()]):
        return terms[()]
    if len(order) == len(order[0]) == terms[order[0]] == 1:
        return order[0][0]
    return Expr("sum", *((terms[atoms], *atoms) for atoms in order))


def _divide(a: Size, b: Size) -> Size:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        whole = _sum(Terms({atoms: factor // b for atoms, factor in _terms(a).items()}))
        rest = a - whole * b
        return whole + (Expr("floordiv", rest, b) if isinstance(rest, Expr) else 0)
    return Expr("floordiv", a, b)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """Return `a / b`, if it is a polynomial."""
    divisor = _terms(b)
    lead, scale = max(divisor.items(), key=lambda term: _degree(term[0]))
    quotient: Size = 0
    while a != 0:
        atoms, factor = max(_terms(a).items(), key=lambda term: _degree(term[0]))
        if not scale or factor % scale or Counter(lead) - Counter(atoms):
            return None
        part: Size = product((Counter(atoms) - Counter(lead)).elements()) * (factor // scale)
        quotient, a = quotient + part, a - part * b
    return quotient


def _degree(atoms: tuple[Expr, ...]) -> tuple[int, list[int]]:
    return len(atoms), [*map(_serial, reversed(atoms))]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = functools.reduce(operator.mul, sizes, 1)
    return result


def operands(expr: Expr) -> list[Number]:
    if expr.op == "sum":
        return [atom for term in expr.args for atom in term[1:]]
    return [] if expr.op in SYMBOLS else list(expr.args)


def symbols(numbers: Iterable[Number]) -> set[Expr]:
    return {expr for expr in parts(numbers) if expr.op in SYMBOLS}


def parts(numbers: Iterable[Number]) -> set[Expr]:
    """Return the expressions, and all those inside them."""
    seen: set[Expr] = set()
    pending = list(numbers)
    while pending:
        if isinstance(expr := pending.pop(), Expr) and expr not in seen:
            seen.add(expr)
            pending += operands(expr)
    return seen


def substitute(number: Number, lookup: Callable[[Expr], Size]) -> Any:
    """Return `number` with each symbol replaced. With integers for them all, that is its value."""
    return substitution(lookup)(number)


def substitution(lookup: Callable[[Expr], Size]) -> Callable[[Any], Any]:
    """Return a function like `substitute`, which works out each shared part once."""

    @functools.cache
    def known(expr: Expr) -> Any:
        if expr.op in SYMBOLS:
            return lookup(expr)
        if expr.op == "sum":
            return sum(product(map(visit, term)) for term in expr.args)
        return apply(expr.op, *map(visit, expr.args))

    def visit(number: Any) -> Any:
        return known(number) if isinstance(number, Expr) else number

    return visit


def encode(number: Number) -> Any:
    """Return a size as JSON: a number, or a list of an operation and its arguments."""
    if not isinstance(number, Expr):
        return number
    if number.op == "sum":
        return ["sum", *([*map(encode, term)] for term in number.args)]
    return [number.op, *map(encode, number.args)]


def decode(data: Any) -> Any:
    match data:
        case int() | float():
            return data
        case ["dim" | "value" as op, str(name), int(index)]:
            return Expr(op, name, index)
        case ["sum", *terms]:
            return sum(product(map(decode, term)) for term in terms)
        case [str(op), *args] if op in FUNCTIONS:
            return apply(op, *map(decode, args))
    raise ValueError(f"{str(data)[:60]} is not a size")
