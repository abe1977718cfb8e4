"""Write a DFT as products with matrices of sines and cosines."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import name_of
from trtbuild.shapes.feeds import Array

_DIRECT = 1024
"""Above this length, a transform is split into two shorter ones."""
_LONGEST = 4096
"""Of those that cannot be split. The matrix then takes up to 256 MiB."""
_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class _Transform:
    """A transform of the rows of a matrix. Real and imaginary parts lie side by side."""

    sign: int
    parts_in: int
    parts_out: int
    is_hermitian: bool = False
    """Whether the input is one side of a spectrum, so that most bins count twice."""


def _as_products(place: Place, emit: Emitter) -> Results:
    expect(place.dtype != ir.DataType.DOUBLE, "it is in float64")
    rank, dims = place.rank(), place.dims()
    default = place.attribute("axis", 1) if place.opset < 20 else -2
    axis = (place.number(2, "axis") if place.input(2) else default) % rank
    is_inverse, is_onesided = bool(place.attribute("inverse")), bool(place.attribute("onesided"))
    to_real, parts = is_inverse and is_onesided, place.fixed(dims[-1])
    if parts is None:
        raise NoMatchError("it is not known to be real or complex")
    how = _Transform(1 if is_inverse else -1, parts, 1 if to_real else 2, to_real)
    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    x = emit("Transpose", emit.cast(place.x, _FLOAT), perm=order)

    length = 2 * (dims[axis] - 1) if to_real else dims[axis]
    if given := place.input(1):
        known = place.sizes().contents.get(given)
        if known is None:
            raise NoMatchError("its length depends on the data")
        length = known.item()
    rows, n = place.fixed(dims[axis]), place.fixed(length)
    if n is None:
        expect(place.span(length)[1] <= _LONGEST, f"its length varies, and exceeds {_LONGEST}")
        y, bins = _of_any_length(place, emit, x, how, is_onesided)
    else:
        read = n // 2 + 1 if to_real else n
        is_usual = not to_real or rows in (None, read)
        expect(is_usual, "ONNX Runtime departs from ONNX at that length of a one-sided spectrum")
        if rows is None:
            x = emit("Pad", x, [0] * (2 * rank - 2) + [read, 0])
        rows, bins = min(rows or read, read), [n // 2 + 1 if is_onesided and not to_real else n]
        y = _of_fixed_length(place, emit, emit.slice(x, -2, 0, rows), how, n, rows, bins[0])
    shape = emit("Concat", emit.slice(emit("Shape", x), 0, 0, -2), bins, [how.parts_out], axis=0)
    y = emit("Reshape", y, shape, allowzero=1)
    return [emit.cast(emit("Transpose", y, perm=np.argsort(order).tolist()), place.dtype)]


def _of_fixed_length(
    place: Place, emit: Emitter, x: ir.Value, how: _Transform, n: int, rows: int, bins: int
) -> ir.Value:
    """Emit the first `bins` of a transform of length `n`, of which `x` has the first `rows`."""
    steps = np.arange(rows)
    weights = np.where(how.is_hermitian & (steps > 0) & (2 * steps != n), 2.0, 1.0)
    weights /= n if how.sign > 0 else 1
    a = max(factor for factor in range(1, math.isqrt(n) + 1) if n % factor == 0)
    if n <= _DIRECT or a == 1:
        expect(n <= _LONGEST, f"its length has a prime factor above {_LONGEST}")
        turns = _turns(how, n, rows, bins) * weights[:, None]
        turns = np.stack([turns, turns * 1j][: how.parts_in], 1)
        matrix = np.stack([turns.real, turns.imag][: how.parts_out], -1).astype(np.float32)
        flat = emit.reshape(x, -1, rows * how.parts_in)
        return _product(place, emit, flat, matrix.reshape(rows * how.parts_in, -1))
    # Cooley and Tukey: transforms of length a, a twiddle, and then transforms of length b.
    b, x = n // a, emit.reshape(x, -1, rows, how.parts_in)
    if how.is_hermitian:
        x = emit("Mul", x, (weights * n).astype(np.float32)[:, None])
    x = emit.reshape(emit("Pad", x, [0, 0, 0, 0, n - rows, 0]), -1, a, b, how.parts_in)
    swap = functools.partial(emit, "Transpose", perm=[0, 2, 1, 3])
    x = _of_fixed_length(place, emit, swap(x), _Transform(how.sign, how.parts_in, 2), a, a, a)
    x, twiddle = emit.reshape(x, -1, b, a, 2), _turns(how, n, b, a)[..., None]
    crossed = emit("Mul", emit("Gather", x, [1, 0], axis=3), np.float32(twiddle.imag * [-1, 1]))
    x = emit("Add", emit("Mul", x, np.float32(twiddle.real)), crossed)
    x = _of_fixed_length(place, emit, swap(x), _Transform(how.sign, 2, how.parts_out), b, b, b)
    x = swap(emit.reshape(x, -1, a, b, how.parts_out))
    return emit.slice(emit.reshape(x, -1, n, how.parts_out), 1, 0, bins)


def _turns(how: _Transform, n: int, rows: int, columns: int) -> Array:
    """Return powers of the n-th root of unity, with exact zeros at the quarter turns."""
    roots = np.exp(how.sign * 2j * np.pi * np.arange(n) / n).round(14)
    turns: Array = roots[np.outer(np.arange(rows), np.arange(columns)) % n]
    return turns


def _of_any_length(
    place: Place, emit: Emitter, x: ir.Value, how: _Transform, is_onesided: bool
) -> tuple[ir.Value, Any]:
    """Emit the transform by a matrix that is made at run time, and the number of its bins."""
    n = emit.length(x, -2)
    if given := place.input(1):
        n = emit.reshape(emit.cast(given, ir.DataType.INT64))
    elif how.is_hermitian:
        n = emit("Mul", emit("Sub", n, 1), 2)
    half = emit("Add", emit("Div", n, 2), 1)
    read, bins = (half, n) if how.is_hermitian else (n, half if is_onesided else n)
    x = emit("Slice", x, [0], emit.reshape(read, 1), [-2])
    steps = emit.reshape(emit.positions(x, -2), -1, 1, 1, 1)
    powers = emit("Mod", emit("Mul", steps, emit.reshape(emit("Range", 0, bins, 1), -1, 1)), n)
    real, size = emit.typed(_FLOAT), emit.cast(n, _FLOAT)
    angles = real("Mul", emit.cast(powers, _FLOAT), real("Div", how.sign * 2 * math.pi, size))
    cos, sin = emit("Cos", angles), emit("Sin", angles)
    pairs = [(cos, sin), (emit("Neg", sin), cos)][: how.parts_in]
    matrix = emit("Concat", *(emit("Concat", *p[: how.parts_out], axis=3) for p in pairs), axis=1)
    if how.is_hermitian:
        is_alone = emit("Equal", emit("Mod", emit("Mul", steps, 2), n), 0)
        matrix = emit("Mul", matrix, real("Where", is_alone, 1, 2))
    matrix = emit("Div", matrix, size) if how.sign > 0 else matrix
    y = _product(place, emit, emit("Flatten", x, axis=-2), emit("Flatten", matrix, axis=2))
    return y, emit.reshape(bins, 1)


def _product(place: Place, emit: Emitter, x: ir.Value, matrix: Any) -> ir.Value:
    """Emit a product that stays in FP32, as a spectrum's quiet bins would drown in FP16."""
    y, unit, reason = emit("MatMul", x, matrix), place.unit, "Fourier transform"
    unit.named = unit.named | {reason: [*unit.named.get(reason, ()), name_of(y)]}
    return y


REWRITE = Rewrite("DFT", _as_products, Place.is_lacking)
