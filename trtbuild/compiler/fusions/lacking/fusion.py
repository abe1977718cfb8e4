"""Find each node that one of those kernels replaces."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking import (
    col2im,
    compress,
    deform,
    max_pool,
    max_unpool,
    nonzero,
    resize,
    scatter,
)
from trtbuild.compiler.fusions.lacking.matcher import Matcher
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of

_MATCHERS = {
    name: module.MATCHER
    for module in (col2im, compress, deform, max_pool, max_unpool, nonzero, resize, scatter)
    for name in module.MATCHER.operators.split()
}


def _lacking(unit: Unit) -> list[tuple[ir.Node, Matcher]]:
    return [
        (node, matcher)
        for node in unit.model.graph
        if (matcher := _MATCHERS.get(node.op_type)) and (not node.domain or operator_of(node))
        if matcher.is_lacking(node, unit)
    ]


@fusion("", when=_lacking)
def fuse_lacking(unit: Unit) -> Iterator[Region]:
    editor, sizes = Editor(unit.model.graph), unit.shapes

    def replace(matcher: Matcher, x: Operands | None) -> None:
        if x is None:
            raise NoMatchError("the ranks of its inputs are not known")
        results = matcher.make(x, Emitter(editor, x.node), unit)
        for old, new in zip(x.node.outputs, results, strict=False):
            dtype = old.dtype or new.dtype
            editor.take_over(old, new)
            new.type = None if dtype is None else ir.TensorType(dtype)

    found = [(node, matcher, sizes.operands(node)) for node, matcher in _lacking(unit)]
    for node, matcher, x in found:
        yield Region(node, functools.partial(replace, matcher, x), True, family=matcher.family)
