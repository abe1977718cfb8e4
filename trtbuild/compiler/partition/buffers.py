"""Which tensors between segments share their memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.model.structure import name_of


def share_buffers(
    pieces: Sequence[Piece], sizes: ShapeAnalysis, ranges: CutRanges, *, is_body: bool = True
) -> dict[str, int]:
    """Return each cut tensor's buffer. Views share one, as do tensors never live together.

    A body's inputs and outputs belong to the graph around it, so a view of one is a copy.
    """
    last_read = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
    groups = _with_views(pieces, is_body)
    homes: dict[str, int] = {}
    capacities: list[int] = []
    busy_until: list[int] = []
    for index, piece in enumerate(pieces):
        for value in piece.outputs:
            group, dims = groups.get(value, [value]), sizes.dims.get(value)
            has_end = any(map(_is_end, group))
            if (
                (has_end and len(group) == 1)
                or name_of(value) in homes
                or not value.name
                or dims is None
                or value.dtype in (None, ir.DataType.STRING)
            ):
                continue
            is_bounded = all(
                sizes.limits.get(s, (0, None))[1] is not None for s in sizes.inner_symbols(dims)
            )
            size = (
                math.prod(ranges.of_dims(dims).max) * value.dtype.bitwidth
                if is_bounded and value.dtype
                else 0
            )
            free = [home for home, until in enumerate(busy_until) if until < index and not has_end]
            home = min(free, key=lambda home: abs(capacities[home] - size), default=len(capacities))
            if not free:
                capacities.append(0)
                busy_until.append(0)
            capacities[home] = max(capacities[home], size)
            last = max(last_read.get(each, index) for each in group)
            busy_until[home] = len(pieces) if has_end else last
            homes |= dict.fromkeys(map(name_of, group), home)
    return homes


def _is_end(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def _with_views(pieces: Sequence[Piece], is_body: bool) -> dict[ir.Value, list[ir.Value]]:
    """Return the tensors that are the same bytes as each. No two inputs or outputs are."""
    groups: dict[ir.Value, list[ir.Value]] = {}
    for piece in (piece for piece in pieces if piece.is_view):
        x, y = piece.inputs[0], piece.outputs[0]
        group = groups.setdefault(x, [x])
        if sum(map(_is_end, [*group, y])) <= (0 if is_body else 1):
            group.append(y)
            groups[y] = group
    return groups
