"""Make each stage of a partition a model of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.segments import Kind
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.partition.placement import Partition
from trtbuild.compiler.partition.views import as_operator
from trtbuild.model.dependence import reads_contents
from trtbuild.model.edit import Editor, extract
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, name_of, op, reads
from trtbuild.plugins.elementwise.view import View
from trtbuild.shapes.symbolic import Expr, Size


@dataclass
class Piece:
    kind: Kind
    nodes: list[ir.Node]
    """In the whole graph, like `inputs` and `outputs`."""
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    model: ir.Model | None = None
    """None for a kernel, an If or a Loop."""
    shape_only: dict[str, Size] = field(default_factory=dict)
    """Further inputs, never read: vectors whose lengths are dims that the host works out."""
    is_view: bool = False
    """Whether its output is its first input's bytes."""


def cut(model: ir.Model, sizes: ShapeAnalysis, partition: Partition) -> list[Piece]:
    needs = [
        list(dict.fromkeys(value for node in stage.nodes for value in partition.needs(node)))
        for stage in partition.stages
    ]
    last_read = {value: index for index, values in enumerate(needs) for value in values}
    editor, pieces = Editor(model.graph), []
    places = {node: place for place, node in enumerate(model.graph)}
    for index, (stage, values) in enumerate(zip(partition.stages, needs, strict=True)):
        made = [value for node in stage.nodes for value in node.outputs]
        own = set(stage.nodes)
        inputs = [v for v in values if v.producer() not in own and not v.is_initializer()]
        outputs = [v for v in made if v.is_graph_output() or last_read.get(v, 0) > index]
        is_graph = stage.kind in ("tensorrt", "host")
        if is_graph and not outputs:  # Only its shapes are read, and the host works those out.
            continue
        piece = Piece(stage.kind, stage.nodes, inputs, outputs if is_graph else made)
        if is_graph:
            nodes = sorted(partition.with_floating(stage.nodes), key=places.__getitem__)
            _extract(model, sizes, nodes, piece, editor)
        elif stage.nodes[0] in partition.views:
            piece.nodes, piece.is_view = [as_operator(stage.nodes[0], sizes)], True
        elif isinstance(operator_of(stage.nodes[0]), View):
            piece.is_view = not reads(stage.nodes[0])[0].is_initializer()
        pieces.append(piece)
    return pieces


def plan_of(
    model: ir.Model, sizes: ShapeAnalysis, partition: Partition, nodes: Sequence[ir.Node]
) -> Piece:
    """Return the plan that would hold only some of the nodes."""
    own = set(nodes)
    needs = dict.fromkeys(value for node in nodes for value in partition.needs(node))
    inputs = [v for v in needs if v.producer() not in own and not v.is_initializer()]
    made = [value for node in nodes for value in node.outputs]
    outputs = [  # No more than a real cut would have, as an output parts what TensorRT would fuse.
        v for v in made if v.is_graph_output() or any(map(reads_contents, {*v.consumers()} - own))
    ]
    piece, held = Piece("tensorrt", [*nodes], inputs, outputs), partition.with_floating(nodes)
    _extract(model, sizes, [n for n in model.graph if n in held], piece, Editor(model.graph))
    return piece


def _extract(
    whole: ir.Model, sizes: ShapeAnalysis, nodes: list[ir.Node], piece: Piece, names: Editor
) -> None:
    model = piece.model = extract(whole, nodes, piece.outputs)
    for node in all_nodes(model.graph):
        for value in node.outputs if not node.domain else ():
            value.shape = None
    originals = {value.name: value for node in nodes for value in reads(node)}
    editor = Editor(model.graph)
    shape_only: dict[Size, ir.Value] = {}
    given, measured = set(piece.inputs), set()
    for value in list(model.graph.inputs):
        original = originals[value.name]
        dims = sizes.dims.get(original)
        if original in given or dims is None:
            value.shape = None if dims is None else declared(dims)
            continue
        for user in value.consumers():  # It reads only the shape.
            emit = Emitter(editor, user)
            for dim in dims:
                if isinstance(dim, Expr) and dim not in shape_only:
                    name = names.name(f"{name_of(value)}/dim")
                    shape_only[dim] = ir.val(name, ir.DataType.INT32, declared([dim]))
                    model.graph.inputs.append(shape_only[dim])
            editor.replace(user.outputs[0], _shape_from(emit, user, dims, shape_only))
        measured.add(value)
    if measured:
        prune(model)
        kept = [value for value in model.graph.inputs if value not in measured]
        model.graph.inputs.clear()
        model.graph.inputs.extend(kept)
    piece.shape_only = {name_of(value): dim for dim, value in shape_only.items()}


def declared(dims: Sequence[Size]) -> ir.Shape:
    """Return a shape in which equal expressions have one name, as TensorRT needs."""
    return ir.Shape(dim if isinstance(dim, int) else f"d{dim.serial}" for dim in dims)


def _shape_from(
    emit: Emitter, node: ir.Node, dims: Dims, shape_only: dict[Size, ir.Value]
) -> ir.Value:
    wanted = dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    parts = [emit("Shape", shape_only[dim]) if isinstance(dim, Expr) else [dim] for dim in wanted]
    shape = emit("Concat", *parts, axis=0) if parts else emit.value(np.zeros(0, np.int64))
    return shape if op(node) == "Shape" else emit("ReduceProd", shape, keepdims=0)
