"""Other tools' operators, such as EfficientNMS_TRT, for which one of ours stands in."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.plugins.spec import Operator


def fuse_stand_ins(model: ir.Model, wanted: Callable[[ir.Node, Operator], bool]) -> None:
    """Nodes that name an operator of ours are made afresh too, with all that the parser needs."""
    editor = Editor(model.graph)
    for node in list(model.graph):
        if (operator := operator_of(node)) and (is_ours(node) or wanted(node, operator)):
            results = Emitter(editor, node).operator(operator, *inputs_of(node))
            for old, new in zip(node.outputs, results, strict=True):
                editor.replace(old, new)
