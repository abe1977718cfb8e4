"""Write the determinant of matrices up to 4x4 by cofactors."""

from __future__ import annotations

import functools

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter

_LARGEST = 4


def _by_cofactors(place: Place, emit: Emitter) -> Results:
    size = place.fixed(place.dims()[-1]) or 0
    expect(0 < size <= _LARGEST, f"its matrices may be larger than {_LARGEST}x{_LARGEST}")

    @functools.cache
    def minor(columns: tuple[int, ...]) -> ir.Value:
        """Emit the determinant of those columns of as many of the last rows."""
        row = emit("Gather", place.x, size - len(columns), axis=-2)
        terms = [emit("Gather", row, column, axis=-1) for column in columns]
        for n in range(len(columns)) if columns[1:] else ():
            terms[n] = emit("Mul", terms[n], minor(columns[:n] + columns[n + 1 :]))
        return functools.reduce(lambda rest, term: emit("Sub", term, rest), reversed(terms))

    return [minor(tuple(range(size)))]


REWRITE = Rewrite("Det", _by_cofactors, Place.is_lacking, opset=11)
