"""The nodes that a back end cannot take, and the error that lists them."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.backend.builder import Builder
from trtbuild.backend.segments import Faults, explained
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.errors import MachineError
from trtbuild.model.structure import all_nodes, describe, op
from trtbuild.shapes.ranges import Ranges

_LISTED = 30


def refused(
    model: ir.Model,
    profile: Ranges,
    builder: Builder,
    apart: list[ir.Node],
    known: dict[ir.Node, str],
) -> Faults:
    """Return the `known` faults and the parser's, which is not shown the nodes set `apart`."""
    skip, counts = [*apart, *known], dict[ir.Node, int]()
    if skip or {"TopK", "NonZero", "If"}.intersection(map(op, all_nodes(model.graph))):
        sizes = shapes_of(model)
        sizes.declare_ranks()
        bounds = sizes.bounds(profile)
        for x in filter(
            None, (sizes.operands(n) for n in all_nodes(model.graph) if op(n) == "TopK")
        ):
            if k := x.numbers(1, "k"):
                counts[x.node] = min(bounds(k[0])[1], bounds(x.dims[0][x.axis(-1)])[1])
    faults = support.unsupported_nodes(model, builder, skip, counts)
    faults.update(known.items())
    return faults


def refuse(model: ir.Model, faults: Faults, builder: Builder, hint: str) -> None:
    if faults:
        order = [node for node in (None, *model.graph) if node in faults]
        lines = [f"{describe(n) if n else 'the graph'}: {explained(n, faults[n])}" for n in order]
        if len(lines) > _LISTED:
            rest = sorted({op(node) for node in order[_LISTED:]})
            lines[_LISTED:] = [f"and {len(lines) - _LISTED} more: {', '.join(rest)}"]
        raise MachineError(
            f"{builder.backend} cannot build {len(faults)} of the model's nodes", *lines, hint=hint
        )
