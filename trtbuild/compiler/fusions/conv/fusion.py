"""Put our convolutions in, and grow a channels-last region from each."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import MismatchError, expect
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.compiler.fusions.conv.convolutions import CanRun, fuse_convolution, fuse_long_product
from trtbuild.compiler.fusions.conv.layouts import TO_FIRST, Twins
from trtbuild.compiler.fusions.conv.propagation import carry
from trtbuild.compiler.normalise import prune
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, describe, op

NOT_ASKED = "left to TensorRT; in FP16, or with --no-tf32, --plugins conv chooses ours"


@dataclass
class Outcome:
    fused: int = 0
    left: dict[str, str] = field(default_factory=dict)
    layout_changes: int | None = None


def fuse_convolutions(model: ir.Model, dtype: ir.DataType | None, can_run: CanRun) -> Outcome:
    """Those of that type, in a graph that is already narrowed. With None, they are only counted."""
    found = [node for node in all_nodes(model.graph) if op(node) == "Conv"]
    if not found or dtype is None:
        return Outcome(left=dict.fromkeys(map(describe, found), NOT_ASKED))
    infer_types(model)
    sizes, editor = Sizes(model), Editor(model.graph)
    twins, taken = Twins(sizes.dims), set[ir.Node]()
    outcome = Outcome(
        left={describe(n): "it is inside a subgraph" for n in found if n.graph is not model.graph}
    )
    for node in list(model.graph):
        x, emit = sizes.operands(node), Emitter(editor, node)
        if op(node) == "Conv":
            try:
                expect(x and node.outputs[0] in sizes.dims, "its shapes are not known")
                assert x is not None
                taken.update(fuse_convolution(x, emit, twins, dtype, can_run))
                outcome.fused += 1
            except MismatchError as error:
                outcome.left[describe(node)] = str(error)
        elif x and op(node) == "Gemm" and dtype == ir.DataType.FLOAT:
            fuse_long_product(x, emit)
        elif x and node not in taken and any(value in twins.made for value in node.inputs):
            with contextlib.suppress(MismatchError):
                ranks = {len(sizes.dims.get(value, ())) for value in node.outputs}
                expect(ranks == {4}, "its result is not an image")
                twins.made.update(zip(node.outputs, carry(x, emit, twins), strict=True))
    for value in twins.made:
        maker = value.producer()
        assert maker is not None
        _read_shapes_of_the_twin(value, twins, editor)
        twins.leave(Emitter(editor, maker), value)
    prune(model)
    infer_types(model)
    outcome.layout_changes = sum(bool(v.uses()) or v.is_graph_output() for v in twins.changes)
    return outcome


def _read_shapes_of_the_twin(value: ir.Value, twins: Twins, editor: Editor) -> None:
    for user in value.consumers():
        if op(user) == "Shape" and user.graph is editor.graph:
            span = slice(user.attributes.get_int("start", 0), user.attributes.get_int("end"))
            if axes := TO_FIRST[span]:
                emit = Emitter(editor, user)
                editor.replace(
                    user.outputs[0], emit("Gather", emit("Shape", twins.made[value]), axes)
                )
