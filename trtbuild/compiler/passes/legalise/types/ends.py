"""Convert a model's inputs and outputs of the integer types that TensorRT cannot bind."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.support import NOT_IN_TENSORRT
from trtbuild.compiler.passes.legalise.types.carriers import CARRIERS
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op
from trtbuild.plugins.cast.integers import CastIntegers

_UNBOUND = NOT_IN_TENSORRT.intersection(CARRIERS)


def _casts(unit: Unit) -> list[ir.Node]:
    """Return the Casts between those types and their carriers."""
    ends = (
        (node, {node.inputs[0].dtype, node.outputs[0].dtype})
        for node in unit.nodes("Cast")
        if node.inputs[0]
    )
    return [node for node, types in ends if any(types == {t, CARRIERS[t]} for t in _UNBOUND)]


@fusion("cast", when=lambda unit: unit.is_bundle and _casts(unit))
def fuse_casts(unit: Unit) -> Iterator[Region]:
    """Give a bundle a kernel for each, so that it takes and gives the model's own types."""
    editor, sizes = Editor(unit.model.graph), unit.shapes
    made: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def replace(node: ir.Node) -> None:
        (x,), to = inputs_of(node), ir.DataType(node.attributes.get_int("to", 0))
        expect(x in sizes.dims, "its rank is not known")
        if (x, to) not in made or node.outputs[0].is_graph_output():
            (made[x, to],) = Emitter(editor, node).operator(CastIntegers(to.numpy().name), x)
        editor.replace(node.outputs[0], made[x, to])

    for node in _casts(unit):
        yield Region(node, functools.partial(replace, node), needed=True)


def bind_carriers(graph: ir.Graph) -> None:
    """Make a plan take and give those integers in their carriers, as it has no other way."""
    for value in graph.inputs:
        if value.dtype in _UNBOUND and all(op(user) == "Cast" for user in value.consumers()):
            value.type = ir.TensorType(CARRIERS[value.dtype])
    for value in graph.outputs:
        if value.dtype in _UNBOUND and (node := value.producer()) and op(node) == "Cast":
            value.type = ir.TensorType(CARRIERS[value.dtype])
            node.attributes["to"] = ir.AttrInt64("to", int(value.type.dtype))
