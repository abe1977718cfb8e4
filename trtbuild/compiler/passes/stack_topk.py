"""Make one TopK of independent ones over vectors of one length, as SSD has for its classes."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op, reads


@compiler_pass(when=lambda unit: "nms" in unit.report.rewrites and unit.has("TopK"))
def stack_topk(unit: Unit) -> None:
    model, sizes = unit.model, unit.shapes
    depths: dict[ir.Value, int] = {}
    groups: dict[Hashable, list[ir.Node]] = {}
    for node in model.graph:
        depth = max((depths.get(value, 0) for value in reads(node)), default=0)
        depths.update(dict.fromkeys(node.outputs, depth + (op(node) == "TopK")))
        x = sizes.operands(node) if op(node) == "TopK" and len(node.inputs) == 2 else None
        if x and len(x.dims[0]) == 1 and (k := x.numbers(1)):
            key = depth, x.dims[0], *k, inputs_of(node)[0].dtype, x.attribute("largest", 1)
            groups.setdefault(key, []).append(node)
    editor = Editor(model.graph)
    for nodes in (nodes for nodes in groups.values() if len(nodes) > 1):
        emit, largest = Emitter(editor, nodes[-1]), nodes[0].attributes.get_int("largest", 1)
        rows = emit("Concat", *(emit.reshape(node.inputs[0], 1, -1) for node in nodes), axis=0)
        results = emit.many("TopK", 2, rows, nodes[0].inputs[1], axis=1, largest=largest)
        for row, node in enumerate(nodes):
            for old, result in zip(node.outputs, results, strict=True):
                editor.replace(old, emit("Gather", result, row))
    model.graph.sort()
