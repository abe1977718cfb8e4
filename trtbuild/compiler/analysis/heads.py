"""Tell a plain detection head from one that has more than class scores after its boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, inputs_of, source
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.model.structure import ancestors, op


def why_not_plain(
    model: ir.Model, head: ir.Value, axis: int, dims: Mapping[ir.Value, Dims]
) -> str | None:
    """Return why the head's columns, along `axis`, may not be a box and class scores."""
    columns = dims[head][axis]
    if (task := model.metadata_props.get("task", "detect")) != "detect":
        return f"the model's metadata gives its task as '{task}'"
    for value in model.graph.outputs:
        weights = dims[value][1] if len(dims.get(value, ())) == 4 else None
        if isinstance(weights, int) and isinstance(columns, int) and 4 < weights < columns - 4:
            return f"{value.name} looks like {weights} mask prototypes, with a column for each"
    makers = {op(value.producer()) for value in ancestors([head], _only_moves)}
    if makers & {"TopK", "NonMaxSuppression"}:
        return "its rows are already selected, and hold a score and a label"
    kinds, start = [], 0
    for width, is_probability in _parts(head, axis, dims):
        start += width
        kinds += [is_probability] if start > 4 else []
    if kinds and kinds[0] and not all(kinds):
        return "its scores are followed by columns that are no probabilities"
    return None


def _only_moves(node: ir.Node) -> bool:
    return op(node) in VIEWS | {"Concat", "Gather", "GatherElements", "Cast", "Tile", "Expand"}


def _parts(value: ir.Value, axis: int, dims: Mapping[ir.Value, Dims]) -> Iterator[tuple[int, bool]]:
    """Yield the width of each part of its columns, and whether that is a probability."""
    node, width = value.producer(), dims.get(value, ())[axis : axis + 1]
    given = inputs_of(node) if node else []
    if not width or not isinstance(width[0], int):
        return
    if node and op(node) == "Concat":
        is_along = node.attributes.get_int("axis", 0) % len(dims[value]) == axis
        for part in given if is_along else given[:1]:
            yield from _parts(part, axis, dims)
    elif op(node) in VIEWS and dims.get(given[0], ()).count(width[0]) == 1:
        yield from _parts(given[0], dims[given[0]].index(width[0]), dims)
    else:
        maker = source(value, VIEWS | {"Split", "Slice", "Cast"}).producer()
        yield width[0], op(maker) in ("Sigmoid", "Softmax")
