"""Work out the weights that an exporter left as a Transpose, a Cast or a norm of others.

Otherwise our kernels could not take their layer, and a norm would keep it in FP32.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Collection

import onnx_ir as ir

from trtbuild.calibration.calibrator import CHANNEL_AXES
from trtbuild.compiler.analysis.matching import NoMatchError, region
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.dependence import RANDOM
from trtbuild.model.edit import Editor
from trtbuild.model.structure import ancestors, constant, is_named, op, subgraphs

log = logging.getLogger(__name__)

_SMALL = 1 << 20
"""Elements. Larger weights are stored only if they are no more than what they are made from."""


@compiler_pass(when=lambda unit: unit.precision.is_reduced and unit.has(*CHANNEL_AXES))
def fold_weights(unit: Unit) -> None:
    graph = unit.model.graph
    settled, wanted = _settled(graph, unit.spared), list[ir.Value | None]()
    for node in unit.nodes(*CHANNEL_AXES):
        wanted += node.outputs if node.outputs[0] in settled else node.inputs[1:]
    if not (found := [value for value in dict.fromkeys(wanted) if value and value in settled]):
        return
    editor, dims = Editor(graph), unit.shapes.dims
    for value in found:
        size = math.prod(dims[value]) if value in dims else None
        sources = map(constant, ancestors([value], lambda maker: True))
        most = max(sum(x.size for x in sources if x is not None), _SMALL)
        if not isinstance(size, int) or size > most:
            continue
        try:
            folded = region(unit.model, {}, value)([])
        except NoMatchError as why:
            log.info("%s is worked out at run time, as %s", value.name, why)
            continue
        editor.replace(value, editor.constant(folded, f"{value.name}/folded"))


def _settled(graph: ir.Graph, spared: Collection[str]) -> set[ir.Value]:
    """Return what nodes make from constants alone. Quantised weights stay as they are."""
    found = set[ir.Value]()
    for node in graph:
        is_kept = op(node) in RANDOM or "uantizeLinear" in node.op_type or subgraphs(node)
        is_fixed = all(value in found or value.is_initializer() for value in node.inputs if value)
        if is_fixed and not is_kept and not is_named(node.outputs, spared):
            found.update(node.outputs)
    return found
