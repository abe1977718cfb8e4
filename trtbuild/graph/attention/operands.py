"""Read q, k and v where they are made, so that the transposes before the block disappear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.graph.attention.blocks import Operand, is_private, scaling
from trtbuild.graph.attention.views import PICKS, View
from trtbuild.graph.fusions.matching import VIEWS, MismatchError, expect, inputs_of
from trtbuild.graph.shape_rules import Dims
from trtbuild.graph.sizes import Sizes
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, op, stand_for
from trtbuild.shapes.feeds import Array


@dataclass
class Source:
    value: ir.Value
    layout: str
    dims: Dims
    """In the order of `layout`."""
    third: int | None
    scale: float
    skipped: list[ir.Value]


def find_sources(operands: Sequence[Operand], sizes: Sizes) -> list[Source]:
    """Three, which are one tensor's thirds or else are whole."""
    found = [_earliest(x, sizes, n < 2, may_pick=True) for n, x in enumerate(operands)]
    is_one = len({(x.value, x.layout, x.dims) for x in found}) == 1
    if is_one and [x.third for x in found] == [0, 1, 2]:
        return found
    return [_earliest(x, sizes, n < 2, may_pick=False) for n, x in enumerate(operands)]


def _earliest(operand: Operand, sizes: Sizes, may_scale: bool, *, may_pick: bool) -> Source:
    chain, moves = [operand.value], VIEWS | (PICKS if may_pick else set())
    while (node := chain[0].producer()) and (op(node) in moves or (may_scale and scaling(node))):
        chain.insert(0, (scaling(node) or inputs_of(node))[0])
    for start in range(len(chain) - 1):
        try:
            return _through(chain[start:], operand, sizes)
        except MismatchError:
            continue
    return _through(chain[-1:], operand, sizes)


def _through(chain: list[ir.Value], operand: Operand, sizes: Sizes) -> Source:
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


def _projection(value: ir.Value) -> tuple[ir.Value, Array, Array, list[ir.Value]] | None:
    """The input, weights and bias of `value = x @ weights + bias`, and the values on the way."""
    made, bias, node = [value], None, value.producer()
    if node and op(node) == "Add":
        product, added = sorted(inputs_of(node), key=lambda given: constant(given) is not None)
        made, bias, node = [value, product], constant(added), product.producer()
        if bias is None or bias.ndim != 1 or op(node) != "MatMul":
            return None
    weights = constant(input_at(node, 1)) if node and op(node) in ("MatMul", "Gemm") else None
    if node is None or weights is None or weights.ndim != 2 or not all(map(is_private, made)):
        return None
    if op(node) == "Gemm":
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        weights, bias = weights.T if given.get("transB") else weights, constant(input_at(node, 2))
        is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
        if not is_plain or (input_at(node, 2) and (bias is None or bias.ndim != 1)):
            return None
    bias = np.zeros(1, weights.dtype) if bias is None else bias
    return inputs_of(node)[0], weights, np.broadcast_to(bias, weights.shape[1:]), made


def merge_projections(sources: Sequence[Source], emit: Emitter) -> Source | None:
    """One product for all three, where they share an input."""
    first, found = sources[0], [p for x in sources if (p := _projection(x.value))]
    if (
        len(found) != 3
        or len({(x.layout, x.dims) for x in sources}) != 1
        or len({(x, weights.shape) for x, weights, _, _ in found}) != 1
        or not first.layout.endswith("hd")
        or first.dims[-2] * first.dims[-1] != found[0][1].shape[1]
        or not all(is_private(value) for x in sources for value in x.skipped)
    ):
        return None
    weights, bias = (np.concatenate([p[part] for p in found], -1) for part in (1, 2))
    skipped = [value for p in found for value in p[3]]
    merged = emit("MatMul", found[0][0], weights)
    stand_for(merged, skipped)
    if bias.any():
        merged = emit("Add", merged, bias)
        stand_for(merged, skipped)
    merged.type = first.value.type
    dims = (*first.dims[:-2], 3, *first.dims[-2:])
    return Source(merged, f"{first.layout[:-2]}3hd", dims, 0, 1.0, skipped)
