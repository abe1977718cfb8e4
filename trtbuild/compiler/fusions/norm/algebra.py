"""Tensors as polynomials in x and its statistics, in which all spellings of a norm are equal."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtbuild.shapes.feeds import Array

_ROUNDING = 1e-6
"""How far constants such as 1/768 may be off, having been rounded to FP32."""


class Term(NamedTuple):
    """The powers of x, of its mean, of the mean of its squares, and of 1/sqrt(variance + ε)."""

    x: int = 0
    mean: int = 0
    squares: int = 0
    inverse: int = 0


ONE, X, MEAN, SQUARES = Term(), Term(x=1), Term(mean=1), Term(squares=1)
Polynomial = dict[Term, Array]
"""Each coefficient is a number, or an array that varies only along the normalised axes."""


@dataclass(frozen=True)
class Variance:
    centred: bool
    epsilon: float


def single(term: Term, coefficient: Any = 1.0) -> Polynomial:
    return total([(term, np.asarray(coefficient, np.float64))])


def total(terms: Iterable[tuple[Term, Array]]) -> Polynomial:
    found: Polynomial = {}
    for term, coefficient in terms:
        found[term] = found.get(term, 0) + coefficient
    return {term: coefficient for term, coefficient in found.items() if np.any(coefficient)}


def plus(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    return total([*a.items(), *((term, sign * by) for term, by in b.items())])


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    pairs = itertools.product(a.items(), b.items())
    return total((Term(*map(int.__add__, s, t)), p * q) for (s, p), (t, q) in pairs)


def mean_of(a: Polynomial) -> Polynomial | None:
    if any(by.size > 1 or not 0 <= term.x <= 2 for term, by in a.items()):
        return None
    return total(
        (Term(0, t.mean + (t.x == 1), t.squares + (t.x == 2), t.inverse), by) for t, by in a.items()
    )


def reciprocal(a: Polynomial) -> Polynomial | None:
    """Return that of a constant times a power of the inverse deviation."""
    if len(a) != 1:
        return None
    ((term, by),) = a.items()
    is_safe = not any(term[:3]) and np.all(by)
    return single(Term(inverse=-term.inverse), 1 / by) if is_safe else None


def as_variance(a: Polynomial) -> tuple[Variance, float] | None:
    """Return the variance plus epsilon of which it is a positive multiple, and that multiple."""
    squared_mean = Term(mean=2)
    if not a.keys() <= {SQUARES, squared_mean, ONE} or any(by.size > 1 for by in a.values()):
        return None
    by, less, added = (a[t].item() if t in a else 0.0 for t in (SQUARES, squared_mean, ONE))
    if by <= 0 or added < 0 or (less and abs(less + by) > _ROUNDING * by):
        return None
    return Variance(bool(less), added / by), by


def normal(variance: Variance) -> Polynomial:
    centred = plus(single(X), single(MEAN, variance.centred), -1)
    return times(centred, single(Term(inverse=1)))


def as_affine(a: Polynomial, variance: Variance) -> tuple[Array, Array] | None:
    """Return the scale and the bias, if it is x normalised, scaled and shifted."""
    if (scale := a.get(Term(x=1, inverse=1))) is None:
        return None
    bias = a.get(ONE, np.zeros(()))
    wanted = plus(times(normal(variance), single(ONE, scale)), single(ONE, bias))
    is_same = a.keys() == wanted.keys() and all(
        np.allclose(a[term], wanted[term], _ROUNDING, 0) for term in a
    )
    return (scale, bias) if is_same and np.isfinite(scale + bias).all() else None
