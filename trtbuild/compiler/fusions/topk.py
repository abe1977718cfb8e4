"""Find each TopK that is too long for TensorRT, or long enough to repay a cut."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.analysis.support import MAX_TOPK
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import input_at
from trtbuild.plugins.topk.topk import TYPES, TopK

_LONG_AXIS = 2048
"""From this length, our TopK repays cutting a bundle's plan in two."""


@fusion("topk", when=lambda unit: unit.has("TopK"))
def fuse_topk(unit: Unit) -> Iterator[Region]:
    editor, sizes = Editor(unit.model.graph), unit.shapes
    bounds, is_cut_anyway = sizes.bounds(unit.profile), any(map(is_ours, unit.model.graph))
    for x in filter(None, map(sizes.operands, unit.nodes("TopK"))):
        k, length = x.numbers(1, "k"), bounds(x.dims[0][x.axis(-1)])[1]
        needed = min(bounds(k[0])[1] if k else length, length) > MAX_TOPK
        faster = is_cut_anyway or length >= _LONG_AXIS
        yield Region(x.node, functools.partial(_replace, x, editor), needed, faster)


def _replace(x: Operands, editor: Editor) -> None:
    k, source = x.numbers(1, "k"), inputs_of(x.node)[0]
    expect(k is not None, "K depends on the data")
    is_typed = source.dtype and source.dtype.numpy().name in TYPES
    expect(is_typed, f"our TopK takes only {', '.join(TYPES)}")
    operator = TopK(x.axis(-1), bool(x.attribute("largest", 1)))
    count = input_at(x.node, 1) or np.array(k, np.int64)
    Emitter(editor, x.node).replace_anchor(operator, source, count)
