"""Other tools' operators, such as EfficientNMS_TRT, for which one of ours stands in."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.plugins.spec import Foreign


@fusion("", when=lambda unit: any(map(operator_of, unit.model.graph)))
def fuse_stand_ins(unit: Unit) -> Iterator[Region]:
    """Yield each such node. One of ours is made afresh, with all that the parser needs."""
    editor = Editor(unit.model.graph)
    for node in list(unit.model.graph):
        if (operator := operator_of(node)) and not isinstance(operator, Foreign):
            swap = functools.partial(
                Emitter(editor, node).replace_anchor, operator, *inputs_of(node)
            )
            if is_ours(node):
                swap()
            else:
                yield Region(node, swap, unit.lacks(node.op_type), family=operator.family)
