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
    pieces: Sequence[Piece], sizes: ShapeAnalysis, ranges: CutRanges
) -> dict[str, int]:
    """Return each cut tensor's buffer. Tensors that are never live together share one."""
    last_read = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
    homes: dict[str, int] = {}
    capacities: list[int] = []
    busy_until: list[int] = []
    for index, piece in enumerate(pieces):
        for value in piece.outputs:
            dims = sizes.dims.get(value)
            if (
                value.is_graph_output()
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
            free = [home for home, until in enumerate(busy_until) if until < index]
            home = min(free, key=lambda home: abs(capacities[home] - size), default=len(capacities))
            if not free:
                capacities.append(0)
                busy_until.append(0)
            capacities[home], busy_until[home] = (
                max(capacities[home], size),
                last_read.get(value, index),
            )
            homes[name_of(value)] = home
    return homes
