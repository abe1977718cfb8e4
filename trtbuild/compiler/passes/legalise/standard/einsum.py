"""Spell an Einsum in lower case, which is all that TensorRT reads."""

from __future__ import annotations

import string

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _in_lower_case(place: Place, emit: Emitter) -> Results:
    equation = place.attribute("equation")
    # An implicit output has its axes in the order of their letters, which this keeps.
    letters = sorted({letter for letter in equation if letter.isalpha()})
    expect(len(letters) <= len(string.ascii_lowercase), "it has too many letters")
    table = str.maketrans(dict(zip(letters, string.ascii_lowercase, strict=False)))
    return place.again(emit, *place.node.inputs, equation=equation.translate(table))


REWRITE = Rewrite(
    "Einsum", _in_lower_case, lambda place: any(map(str.isupper, place.attribute("equation", "")))
)
