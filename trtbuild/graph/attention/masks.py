"""All that a block does to its scores, as the one mask that the operator takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.graph.attention.blocks import Block, Term
from trtbuild.graph.dry_run import DryRun
from trtbuild.graph.fusions.matching import expect
from trtbuild.graph.fusions.reshaping import Reshaper
from trtbuild.model.dependence import reads_contents
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import ancestors
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Range, corner_points

_HIDDEN = -1e4
"""A score that is lowered this much has no weight beside one that is not."""
_SWALLOWS = -1e12
"""Adding a score to this leaves it as it is, in FP32."""


def find_causal(model: ir.Model, blocks: Sequence[Block], profile: Mapping[str, Range]) -> None:
    """Turn into `causal` each mask that is made from shapes alone, and is a lower triangle."""

    @functools.cache
    def is_fixed(value: ir.Value) -> bool:
        return not any(v.is_graph_input() for v in ancestors([value], reads_contents))

    fixed = [(block, term) for block in blocks for term in block.terms if is_fixed(term.value)]
    if not fixed:
        return
    dry_run = DryRun(model, contents_of=[term.value for _, term in fixed])
    traces = [dry_run.trace(point) for point in corner_points([profile])]
    for block, term in fixed:
        # With a second mask, a row may be hidden whole, and then the size of the first one counts.
        most = _HIDDEN if len(block.terms) == 1 else -np.inf
        if block.inner and (
            all(
                _is_triangle(
                    term, trace.contents.get(term.value), trace.shapes.get(block.inner[0]), most
                )
                for trace in traces
            )
        ):
            block.causal = True
            block.terms.remove(term)


def _is_triangle(
    term: Term, array: Array | None, scores: Sequence[int] | None, most: float
) -> bool:
    if array is None or scores is None or list(array.shape[-2:]) != list(scores[-2:]):
        return False
    if term.fill is not None:
        array = np.where(array == term.fills_if, term.fill, 0)
    added = array.astype(np.float64) * term.factor
    return bool(np.where(np.tri(scores[-2], scores[-1]), added == 0, added <= most).all())


def emit_mask(block: Block, emit: Emitter, reshaper: Reshaper) -> tuple[str, list[ir.Value]]:
    """The operator's `mask`, and the input that goes with it."""
    if not block.terms:
        return "none", []
    only = block.terms[0] if len(block.terms) == 1 else None
    parts = []
    for term in block.terms:
        value = term.value
        if term.fill is not None:
            fill = np.array(term.fill * term.factor, np.float32)
            expect(only or fill <= _SWALLOWS, "it has several masks, and one replaces its scores")
            value = emit(
                "Where", value, *[fill, np.zeros_like(fill)][:: 1 if term.fills_if else -1]
            )
        elif not only or term.factor != 1:
            value = emit.cast(value, ir.DataType.FLOAT)
            value = value if term.factor == 1 else emit("Mul", value, np.array(term.factor, "f"))
        parts.append(_of_rank_four(block, term, value, emit, reshaper))
    total = functools.reduce(functools.partial(emit, "Add"), parts)
    return "replace" if only and only.fill is not None else "add", [total]


def _of_rank_four(
    block: Block, term: Term, value: ir.Value, emit: Emitter, reshaper: Reshaper
) -> ir.Value:
    expect(term.value in reshaper.dims, f"the shape of {term.value.name} is not known")
    own, heads = reshaper.dims[term.value], block.result.dims[1]
    expect(len(own) <= len(term.scores), "a mask is larger than its scores")
    *lead, rows, keys = (1,) * (len(term.scores) - len(own)) + own
    if all(dim == 1 for dim in lead):
        lead = [1, 1]
    elif term.scores[-3] == heads and all(dim == 1 for dim in lead[:-1]):
        lead = [1, lead[-1]]
    elif len(lead) != 2:  # The scores have their batch and heads in other axes.
        value = emit("Expand", value, reshaper.shape(emit, (*term.scores[:-2], 1, 1)))
        own, lead = (), list(block.result.dims[:2])
    return reshaper.reshape(emit, value, own, (*lead, rows, keys))
