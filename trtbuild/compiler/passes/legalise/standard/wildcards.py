"""Work out the 0 and -1 that an input may put in a Reshape's target.

The shape analysis takes a target that is not constant for the result's sizes.
"""

from __future__ import annotations

import numpy as np

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.shapes.symbolic import symbols


def _may_have_one(place: Place) -> bool:
    target = place.input(1)
    if target is None or not any(bounds.values for bounds in place.unit.profile.values()):
        return False
    sizes, least = place.sizes(), 0 if place.attribute("allowzero") else 1
    return any(
        any(symbol.op == "value" for symbol in symbols([size]))
        and not sizes.inner_symbols([size])
        and place.span(size)[0] < least
        for size in np.ravel(sizes.contents.get(target, [])).tolist()
    )


def _spelt_out(place: Place, emit: Emitter) -> Results:
    x, target = inputs_of(place.node)
    if not place.attribute("allowzero") and (rank := place.rank()):
        axes = np.arange(place.sizes().contents[target].size).clip(max=rank - 1)
        target = emit(
            "Where", emit("Equal", target, 0), emit("Gather", emit("Shape", x), axes), target
        )
    is_open = emit("Equal", target, -1)
    others = emit("ReduceProd", emit("Where", is_open, 1, target))
    rest = emit("Div", emit("Size", x), emit("Max", others, 1))
    # The Max lets the bounds show that no wildcard is left.
    return [emit("Reshape", x, emit("Max", emit("Where", is_open, rest, target), 0), allowzero=1)]


REWRITE = Rewrite("Reshape", _spelt_out, _may_have_one, opset=14)
