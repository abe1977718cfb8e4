"""Read q, k and v where they are made, so that the transposes before the block disappear."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import (
    VIEWS,
    NoMatchError,
    expect,
    inputs_of,
    is_private,
    scaling,
)
from trtbuild.compiler.analysis.projections import projection
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.attention.blocks import Operand
from trtbuild.compiler.fusions.attention.views import PICKS, View
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import is_named, op, stand_for
from trtbuild.shapes.symbolic import exact_quotient, product

ORDERS = ("bhsd", "bshd")


@dataclass
class Source:
    value: ir.Value
    layout: str
    dims: Dims
    """In the order of `layout`."""
    third: int | None
    scale: float
    skipped: list[ir.Value]
    run: tuple[int, int] | None = None
    """The first of its heads and their count, if the tensor has others too."""


def find_sources(operands: Sequence[Operand], sizes: ShapeAnalysis) -> list[Source]:
    """Return the sources of q, k and v, which are one tensor's thirds or else are whole."""
    found = [_earliest(x, sizes, n < 2, may_pick=True) for n, x in enumerate(operands)]
    is_one = len({(x.value, x.layout, x.dims) for x in found}) == 1
    if is_one and [x.third for x in found] == [0, 1, 2]:
        return found
    return [_earliest(x, sizes, n < 2, may_pick=False) for n, x in enumerate(operands)]


def _earliest(operand: Operand, sizes: ShapeAnalysis, may_scale: bool, *, may_pick: bool) -> Source:
    chain, moves = [operand.value], VIEWS | (PICKS if may_pick else set())
    while (node := chain[0].producer()) and (op(node) in moves or (may_scale and scaling(node))):
        chain.insert(0, (scaling(node) or inputs_of(node))[0])
    for start in range(len(chain) - 1):
        try:
            return _through(chain[start:], operand, sizes)
        except NoMatchError:
            continue
    return _through(chain[-1:], operand, sizes)


def _through(chain: list[ir.Value], operand: Operand, sizes: ShapeAnalysis) -> Source:
    expect(chain[0] in sizes.dims, "its shapes are not known")
    view, scale = View(sizes.dims[chain[0]]), 1.0
    for value in chain[1:]:
        view.follow(value, sizes)
        scale *= (scaling(value.producer()) or (None, 1.0))[1]
    letters = {"rows": "bhsd", "columns": "bhds", "joined": "bshd"}[operand.form]
    named = dict(zip("bhsd3", (*operand.dims, 3), strict=True))
    view.reshape([named[letter] for letter in letters])
    layout = view.layout(letters)
    expect(layout.endswith("d") or len(chain) == 1, "its columns are not contiguous")
    return Source(chain[0], layout, tuple(named[a] for a in layout), view.third, scale, chain[1:])


def traced_back(
    like: Source,
    value: ir.Value,
    sizes: ShapeAnalysis,
    role: int | None = None,
    may_scale: bool = False,
) -> Source:
    """Return the source of a tensor that is laid out like another. It may be third `role`."""
    skipped = [*like.skipped, *([] if value is like.value else [like.value])]
    found = replace(like, value=value, scale=1.0, skipped=[])
    if like.layout in ORDERS:
        form: Literal["rows", "joined"] = "rows" if like.layout == "bhsd" else "joined"
        operand = Operand(value, form, tuple(like.dims[like.layout.index(a)] for a in "bhsd"))
        for may_pick in (False, True):
            with contextlib.suppress(NoMatchError):
                earlier = _earliest(operand, sizes, may_scale, may_pick=may_pick)
                found = earlier if earlier.third in (None, role) else found
    found = replace(found, scale=found.scale * like.scale, skipped=skipped + found.skipped)
    return as_stored(found, sizes)


def as_stored(source: Source, sizes: ShapeAnalysis) -> Source:
    """Return it with its axes of size 1, which fit anywhere, where its tensor has them."""
    named = dict(zip(source.layout, source.dims, strict=True))
    real = [axis for axis in source.layout if named[axis] != 1]
    same = [order for order in ORDERS if [axis for axis in order if named[axis] != 1] == real]
    if not same:
        return source
    lead = sizes.dims.get(source.value, ())[:-1][:3]
    order = next((o for o in same if tuple(named[axis] for axis in o[:3]) == lead), same[-1])
    return replace(source, layout=order, dims=tuple(named[axis] for axis in order))


def without_repeats(k: Source, v: Source, sizes: ShapeAnalysis) -> list[Source]:
    """Return the keys and values from before their heads were repeated for grouped queries."""
    found = [_before_repeat(source, sizes, source is k) for source in (k, v)]
    heads = {source and source.dims[source.layout.index("h")] for source in found}
    return [source for source in found if source] if len(heads) == 1 and all(found) else [k, v]


def _before_repeat(source: Source, sizes: ShapeAnalysis, may_scale: bool) -> Source | None:
    node = source.value.producer()
    if not node or op(node) != "Expand" or source.layout not in ORDERS:
        return None
    given, at = inputs_of(node)[0], source.layout.index("h")
    old, new = sizes.dims.get(given, ()), sizes.dims[source.value]
    grown = [axis for axis, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]]
    if len(old) != len(new) or len(grown) != 1 or old[grown[0]] != 1:
        return None
    heads = exact_quotient(source.dims[at], new[grown[0]])
    if not isinstance(heads, int) or product(new[grown[0] + 1 :]) != product(source.dims[at + 1 :]):
        return None
    named = dict(zip(source.layout, source.dims, strict=True)) | {"h": heads}
    form: Literal["rows", "joined"] = "rows" if source.layout == "bhsd" else "joined"
    operand = Operand(given, form, tuple(named[letter] for letter in "bhsd"))
    found = _earliest(operand, sizes, may_scale, may_pick=False)
    found.scale *= source.scale
    found.skipped += [source.value, *source.skipped]
    return found


def is_biased(source: Source) -> bool:
    found = projection(source.value)
    return found is not None and bool(found.bias.any())


def merge_projections(
    sources: Sequence[Source], emit: Emitter, spared: Collection[str]
) -> Source | None:
    """Emit one product for all three, if they share an input and the user named none."""
    first, found = sources[0], [p for x in sources if (p := projection(x.value))]
    skipped = [value for p in found for value in p.values]
    if (
        len(found) != 3
        or len({(x.layout, x.dims) for x in sources}) != 1
        or len({(p.input, p.weights.shape) for p in found}) != 1
        or not first.layout.endswith("hd")
        or first.dims[-2] * first.dims[-1] != found[0].weights.shape[1]
        or not all(is_private(value) for x in sources for value in (x.value, *x.skipped))
        or is_named(skipped, spared)
    ):
        return None
    merged = emit("MatMul", found[0].input, np.concatenate([p.weights for p in found], -1))
    stand_for(merged, skipped)
    if (bias := np.concatenate([p.bias for p in found])).any():
        merged = emit("Add", merged, bias)
        stand_for(merged, skipped)
    merged.type = first.value.type
    dims = (*first.dims[:-2], 3, *first.dims[-2:])
    return Source(merged, f"{first.layout[:-2]}3hd", dims, 0, 1.0, skipped)
