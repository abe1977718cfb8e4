"""What a graph's host segments cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.work import is_product, multiply_adds, typical_shapes
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.model.structure import all_nodes
from trtbuild.shapes.ranges import Ranges


def work_of(pieces: Sequence[Piece], sizes: ShapeAnalysis, ranges: Ranges) -> Counter[str]:
    """Return, at opt, the multiply-adds on the `host` and in `all`, and the bytes `copied`.

    The bodies that are built apart are left out.
    """
    shape_of, work = typical_shapes(sizes, ranges), Counter[str]()
    on_host = {node for piece in pieces if piece.kind == "host" for node in piece.nodes}
    for piece in (piece for piece in pieces if piece.kind not in ("branch", "loop")):
        own = sum(multiply_adds(n, shape_of) for n in all_nodes(piece.nodes) if is_product(n))
        work.update({"all": own, "host": own * (piece.kind == "host")})
        for value in (*piece.inputs, *piece.outputs) if piece.kind == "host" else ():
            crosses = not on_host.issuperset(filter(None, (value.producer(), *value.consumers())))
            if crosses and value.dtype and value.dtype != ir.DataType.STRING:
                work["copied"] += math.ceil(math.prod(shape_of(value)) * value.dtype.itemsize)
    return work
