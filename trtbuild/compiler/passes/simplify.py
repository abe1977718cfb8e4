"""Fold what shapes and constants decide, so that patterns look the same in every export."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, revision
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.dependence import RANDOM, reads_contents
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, op, subgraphs
from trtbuild.shapes.ranges import Range

_SIMPLIFIED = "trtbuild.simplified"


def _may_select(unit: Unit) -> bool:
    """Return whether it selects or branches, as a detector does, and has changed since this ran."""
    kinds = "NonMaxSuppression", "NonZero", "TopK", "RoiAlign", "If", "Loop"
    selects = unit.has(*kinds) or any(map(operator_of, unit.model.graph))
    return selects and unit.model.meta.get(_SIMPLIFIED) != revision(unit.model)


@compiler_pass()
def simplify(unit: Unit) -> None:
    """Fold until nothing changes. An If is settled if the whole profile takes one branch."""
    model = unit.model
    while True:
        editor, sizes = Editor(model.graph), unit.shapes
        if not (_settle_branches(editor, sizes, unit.profile) or _fold(editor, sizes)):
            break
        prune(model)
        infer_types(model)
    model.meta[_SIMPLIFIED] = revision(model)


simplify_selection = replace(simplify, when=_may_select, opset=12)  # Min and Max take integers.


def _settle_branches(editor: Editor, sizes: ShapeAnalysis, profile: Mapping[str, Range]) -> bool:
    bounds, changed = sizes.bounds(profile), False
    for node in reversed(list(all_nodes(editor.graph))):  # The inner ones first.
        if op(node) == "If" and (condition := sizes.contents.get(node.inputs[0])) is not None:  # type: ignore[arg-type]
            low, high = bounds(condition.item())
            if low == high:
                editor.inline(node, node.attributes["then_branch" if low else "else_branch"].value)
                changed = True
    return changed


def _fold(editor: Editor, sizes: ShapeAnalysis) -> bool:
    seen: dict[Hashable, ir.Node] = {}
    changed = False
    for node in list(editor.graph):
        if subgraphs(node) or op(node) in RANDOM or node.domain:
            continue
        if any(value.is_graph_output() for value in node.outputs):
            continue
        arrays = [sizes.constant(value) for value in node.outputs]
        if all(array is not None for array in arrays):
            results = [editor.constant(array, f"{node.name}/folded") for array in arrays]
            for result, old in zip(results, node.outputs, strict=True):
                sizes.dims[result], sizes.contents[result] = sizes.dims[old], sizes.contents[old]
        elif op(node) == "Shape" and (shape := _shape_before_transpose(node, editor)):
            results = [shape]
        elif _does_nothing(node, sizes) and node.inputs[0]:
            results = [node.inputs[0]]
        elif (same := seen.setdefault(_signature(node, sizes), node)) is not node:
            results = list(same.outputs)
        else:
            continue
        ir.convenience.replace_all_uses_with(node.outputs, results)
        changed = True
    return changed


def _shape_before_transpose(node: ir.Node, editor: Editor) -> ir.Value | None:
    """Measure a Transpose's input instead, so that this is seen to have one real user."""
    moved = node.inputs[0]
    maker = moved.producer() if moved else None
    if (
        not moved
        or not maker
        or op(maker) != "Transpose"
        or any(map(reads_contents, moved.consumers()))
    ):
        return None
    span = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
    if not (axes := list(maker.attributes.get_ints("perm", ()))[span]):
        return None
    emit = Emitter(editor, node)
    return emit("Gather", emit("Shape", maker.inputs[0]), axes)


def _does_nothing(node: ir.Node, sizes: ShapeAnalysis) -> bool:
    source, result = node.inputs[0] if node.inputs else None, node.outputs[0]
    if source is None or len(node.outputs) > 1:
        return False
    if op(node) == "Cast":
        return source.dtype == node.attributes.get_int("to")
    if op(node) == "Identity" or (op(node) == "Concat" and len(node.inputs) == 1):
        return True
    x = sizes.operands(node)
    if x is None or x.dims[0] != sizes.dims.get(result):
        return False
    if op(node) == "Slice":
        return all(cut[3] == 1 for cut in slices(x) or [(0,) * 4])
    return op(node) in ("Reshape", "Expand", "Split", "Tile", "Flatten")


def _signature(node: ir.Node, sizes: ShapeAnalysis) -> Hashable:
    def key(value: ir.Value | None) -> Hashable:
        array = sizes.constant(value)
        return (
            value
            if array is None or array.size > 64
            else (array.dtype, array.shape, array.tobytes())
        )

    attributes = (ir.serde.serialize_attribute(a) for _, a in sorted(node.attributes.items()))
    used = tuple(bool(value.name) for value in node.outputs)
    return op(node), used, *map(key, node.inputs), *(a.SerializeToString() for a in attributes)
