"""What a model's shapes depend on: its inputs' shapes alone, some inputs' contents, or its data."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.model.operators import operator_of
from trtbuild.model.structure import (
    all_nodes,
    ancestors,
    constant,
    input_at,
    name_of,
    op,
    reads,
    subgraphs,
)

MAX_SHAPE_TENSOR = 64
"""TensorRT's limit on the elements of a shape tensor."""

_SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Upsample", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "CenterCropPad", "AffineGrid"), (1,)),
    **dict.fromkeys(("Resize", "Slice", "DFT", "Col2Im"), (1, 2, 3, 4)),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "MelWeightMatrix": (0, 1),
    "MaxUnpool": (2,),
    "STFT": (1, 3),
    "com.microsoft.GroupQueryAttention": (6,),
}
_SIZED_BY_DATA = {
    "NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "Scan", "SplitToSequence",
    "SequenceAt", "SequenceInsert", "SequenceErase", "StringSplit", "StringNormalizer",
    "ImageDecoder",
}  # fmt: skip
_SIZE_ARITHMETIC = {
    "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Transpose", "Gather", "Slice",
    "Split", "Concat", "Cast", "Add", "Sub", "Mul", "Div", "Min", "Max", "Floor", "Ceil", "Where",
    "Equal",
}  # fmt: skip
_ORDERED = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Sub", "Div"}
SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_SELECTING = {"TopK", "ArgMax", "ArgMin", "Hardmax", "NonZero", "NonMaxSuppression"}
RANDOM = {
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli",
    "Multinomial", "Dropout",
}  # fmt: skip


@dataclass(frozen=True)
class Dependence:
    shape_inputs: tuple[str, ...]
    """Inputs whose contents decide shapes."""
    on_data: bool
    """Whether two samples that agree in their shapes and shape inputs may differ further in."""


def shape_operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose contents decide the shapes of the node's outputs."""
    indices: Sequence[int] = _SHAPE_OPERANDS.get(op(node), ())
    if operator := operator_of(node):
        indices = operator.shape_inputs(len(node.inputs))
    elif op(node).startswith("Reduce"):
        indices = (1,)
    elif op(node) == "Loop" and has_scan_outputs(node) and is_counted(node):
        indices = (0,)
    return [value for index in indices if (value := input_at(node, index)) is not None]


def has_scan_outputs(loop: ir.Node) -> bool:
    return len(loop.outputs) > len(loop.inputs) - 2


def is_counted(loop: ir.Node) -> bool:
    """Return whether only its trip count can end it."""

    def origin(value: ir.Value | None) -> ir.Value | None:
        while value and (node := value.producer()) and op(node) in ("Identity", "Cast"):
            value = node.inputs[0]
        return value

    def is_true(value: ir.Value | None) -> bool:
        array = constant(origin(value))
        return array is not None and array.dtype == bool and bool(array.all())

    (body,), first = subgraphs(loop), input_at(loop, 1)
    goes_on = origin(body.outputs[0]) is body.inputs[1] or is_true(body.outputs[0])
    return goes_on and (first is None or is_true(first))


def reads_contents(node: ir.Node) -> bool:
    return op(node) not in ("Shape", "Size")


def made_from_data(graph: ir.Graph) -> set[ir.Value]:
    """Return the inputs, and the tensors that depend on more than their shapes."""
    return _made_from(graph, graph.inputs)


def _made_from(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    live = set(sources)
    for node in nodes:
        if reads_contents(node) and not live.isdisjoint(reads(node)):
            live.update(node.outputs)
    return live


def known_only_on_the_device(graph: ir.Graph) -> set[ir.Value]:
    """Return the tensors that neither shapes nor shape inputs decide."""
    shape_inputs = analyse(graph).shape_inputs
    random = [value for node in graph if op(node) in RANDOM for value in node.outputs]
    return _made_from(graph, [*random, *(v for v in graph.inputs if v.name not in shape_inputs)])


def size_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Return the integer tensors that are computed from data, and from which shapes follow."""
    data = known_only_on_the_device(graph)
    operands = [value for node in all_nodes(graph) for value in shape_operands(node)]
    outer = ancestors(operands, lambda node: node.graph is not graph and reads_contents(node))
    found = ancestors(outer & data, lambda node: _keeps_order(node, data))
    return [
        value
        for node in graph
        for value in node.outputs
        if value in found and value in data and value.dtype in SIZE_TYPES
        if not _keeps_order(node, data)
    ]


def mode_inputs(graph: ir.Graph) -> list[str]:
    """Return the inputs that are one flag or number, and on which an If or a Loop depends."""
    deciding = [v for n in graph if op(n) in ("If", "Loop") for v in n.inputs[:2] if v is not None]
    found = ancestors(deciding, reads_contents)
    return [
        name_of(value)
        for value in graph.inputs
        if value in found and value.dtype in (ir.DataType.BOOL, *SIZE_TYPES)
        if value.shape is not None and all(dim == 1 for dim in value.shape)
    ]


def _keeps_order(node: ir.Node, data: Collection[ir.Value]) -> bool:
    """Return whether it moves or scales integers from `data`, so that their ranges carry over."""
    given = [value for value in node.inputs if value is not None and value in data]
    if not all(value.dtype in SIZE_TYPES for value in (*given, *node.outputs)):
        return False
    if op(node) in ("Add", "Mul"):
        return len(given) == 1
    is_first = given == [*node.inputs[:1]]
    return op(node) == "Concat" or (is_first and op(node) in _ORDERED)


def is_sized_by_data(node: ir.Node) -> bool:
    """Return whether its shapes depend on data, as an unknown operator's are taken to."""
    if operator := operator_of(node):
        return bool(operator.counted)
    return op(node) in _SIZED_BY_DATA or bool(node.domain)


def analyse(graph: ir.Graph) -> Dependence:
    nodes = list(all_nodes(graph))
    operands = [value for node in nodes for value in shape_operands(node)]
    sizes = ancestors(operands, reads_contents)
    conditions = [v for node in nodes if op(node) == "If" and (v := node.inputs[0]) is not None]
    deciding = sizes | ancestors(conditions, reads_contents)
    shape_inputs = [value for value in graph.inputs if value in sizes and _fits_a_shape(value)]
    if shape_inputs:  # A speaker's number is data, though the length of the speech depends on it.
        data = _made_from(nodes, (value for value in graph.inputs if not _fits_a_shape(value)))
        direct = ancestors(
            operands,
            lambda n: _keeps_order(n, data) if n.outputs[0] in data else reads_contents(n),
        )
        shape_inputs = [value for value in shape_inputs if value in direct]
    if any(len(value.shape or ()) > 1 for value in shape_inputs):
        # A small mask that is summed to a length is data. A table of sizes is only taken apart.
        tables = ancestors(operands, lambda node: op(node) in _SIZE_ARITHMETIC)
        shape_inputs = [v for v in shape_inputs if len(v.shape or ()) < 2 or v in tables]
    on_data = (
        any(map(is_sized_by_data, nodes))
        or any(value in deciding and value not in shape_inputs for value in graph.inputs)
        or any(op(value.producer()) in RANDOM for value in deciding)
    )
    return Dependence(tuple(map(name_of, shape_inputs)), on_data)


def sized_by_data(graph: ir.Graph) -> set[str]:
    """Return the tensors whose shapes may depend on the data."""
    dependence = analyse(graph)
    data = {value for value in graph.inputs if value.name not in dependence.shape_inputs}
    found: set[ir.Value] = set()
    for node in graph if dependence.on_data else ():
        inside = list(all_nodes([node]))
        deciding = reads(node) if inside[1:] else shape_operands(node)
        is_new = any(map(is_sized_by_data, inside)) or not data.isdisjoint(deciding)
        if is_new or not found.isdisjoint(reads(node)):
            found.update(node.outputs)
            data.update(node.outputs)
        elif op(node) in RANDOM or (reads_contents(node) and not data.isdisjoint(reads(node))):
            data.update(node.outputs)
    return {*map(name_of, found)}


def detection_outputs(graph: ir.Graph) -> list[str]:
    """Return the outputs that come after NMS."""
    chosen: set[ir.Value] = set()
    for node in graph:
        inside = [(op(inner), operator_of(inner)) for inner in all_nodes([node])]
        is_nms = any(kind == "NonMaxSuppression" or (o and o.family == "nms") for kind, o in inside)
        if is_nms or not chosen.isdisjoint(reads(node)):
            chosen.update(node.outputs)
    return [name_of(value) for value in graph.outputs if value in chosen]


def _fits_a_shape(value: ir.Value) -> bool:
    shape = value.shape
    if value.dtype not in SIZE_TYPES or shape is None:
        return False
    return shape.is_static() and math.prod(shape.numpy()) <= MAX_SHAPE_TENSOR


def selects(node: ir.Node) -> bool:
    """Return whether it chooses among its input's elements, so that near ties matter."""
    operator = operator_of(node)
    if op(node) == "MaxPool":
        return any(indices.uses() or indices.is_graph_output() for indices in node.outputs[1:])
    return op(node) in _SELECTING or (operator is not None and operator.family in ("nms", "topk"))


def is_random(node: ir.Node) -> bool:
    return op(node) in RANDOM and (op(node) != "Dropout" or input_at(node, 2) is not None)
