"""Remove each Dropout that is not training, as it keeps its neighbours from being fused."""

from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.structure import constant, input_at


@compiler_pass(when=lambda unit: unit.has("Dropout"), rewrite="dropout")
def drop_dropout(unit: Unit) -> None:
    editor = Editor(unit.model.graph)
    for node in unit.nodes("Dropout"):
        x, training = node.inputs[0], input_at(node, 2)
        is_idle = training is None or ((flag := constant(training)) is not None and not flag.any())
        is_needed = any(v.is_graph_output() or v.name in unit.spared for v in node.outputs)
        if x and is_idle and not (is_needed or any(mask.uses() for mask in node.outputs[1:])):
            editor.replace(node.outputs[0], x)
