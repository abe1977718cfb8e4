"""TopK."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import explain, inputs_of
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import input_at, op, reads
from trtbuild.plugins.topk.topk import TYPES, TopK
from trtbuild.shapes.symbolic import Size


def stack_topk(model: ir.Model, sizes: Sizes) -> None:
    """Independent TopKs over vectors of one length, as SSD has for its classes, become one."""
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


def fuse_topk(model: ir.Model, sizes: Sizes, wanted: Callable[[Size, Size], bool]) -> None:
    """`wanted` is asked with the length of the axis and K."""
    editor = Editor(model.graph)
    for node in list(model.graph):
        x = sizes.operands(node) if op(node) == "TopK" else None
        if x is None:
            continue
        k, source = x.numbers(1, "k"), inputs_of(node)[0]
        if k is None:
            explain(node, "K depends on the data")
        elif source.dtype is None or source.dtype.numpy().name not in TYPES:
            explain(node, f"our TopK takes only {', '.join(TYPES)}")
        elif wanted(x.dims[0][x.axis(-1)], k[0]):
            operator = TopK(x.axis(-1), bool(x.attribute("largest", 1)))
            count = input_at(node, 1) or np.array(k, np.int64)
            results = Emitter(editor, node).operator(operator, source, count)
            for old, new in zip(node.outputs, results, strict=True):
                editor.replace(old, new)
