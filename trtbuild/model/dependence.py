"""What a model's shapes depend on: its inputs' shapes alone, some inputs' contents, or its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, ancestors, input_at, name_of, op, reads

MAX_SHAPE_TENSOR = 64
"""TensorRT's limit on the elements of a shape tensor."""

_SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Upsample", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "CenterCropPad", "AffineGrid"), (1,)),
    **dict.fromkeys(("Resize", "Slice", "Pad", "DFT", "Col2Im"), (1, 2, 3, 4)),
    "Range": (0, 1, 2),
    "MelWeightMatrix": (0, 1),
    "MaxUnpool": (2,),
    "STFT": (1, 3),
}
_SIZED_BY_DATA = {
    "NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "Scan", "SplitToSequence",
    "SequenceAt", "SequenceInsert", "SequenceErase", "StringSplit", "StringNormalizer",
    "ImageDecoder",
}  # fmt: skip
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
    """The inputs whose contents decide the shapes of the node's outputs."""
    indices: Sequence[int] = _SHAPE_OPERANDS.get(op(node), ())
    if operator := operator_of(node):
        indices = operator.shape_inputs(len(node.inputs))
    elif op(node).startswith("Reduce"):
        indices = (1,)
    return [value for index in indices if (value := input_at(node, index)) is not None]


def reads_contents(node: ir.Node) -> bool:
    return op(node) not in ("Shape", "Size")


def made_from_data(graph: ir.Graph) -> set[ir.Value]:
    """The inputs, and the tensors that depend on more than their shapes."""
    live = set(graph.inputs)
    for node in graph:
        if reads_contents(node) and not live.isdisjoint(reads(node)):
            live.update(node.outputs)
    return live


def is_sized_by_data(node: ir.Node) -> bool:
    """Unknown operators from other domains are assumed to be."""
    if operator := operator_of(node):
        return bool(operator.counted)
    return op(node) in _SIZED_BY_DATA or bool(node.domain)


def analyse(graph: ir.Graph) -> Dependence:
    nodes = list(all_nodes(graph))
    sizes = ancestors((v for node in nodes for v in shape_operands(node)), reads_contents)
    conditions = [v for node in nodes if op(node) == "If" and (v := node.inputs[0]) is not None]
    deciding = sizes | ancestors(conditions, reads_contents)
    shape_inputs = [value for value in graph.inputs if value in sizes and _fits_a_shape(value)]
    on_data = (
        any(map(is_sized_by_data, nodes))
        or any(value in deciding and value not in shape_inputs for value in graph.inputs)
        or any(op(value.producer()) in RANDOM for value in deciding)
    )
    return Dependence(tuple(map(name_of, shape_inputs)), on_data)


def sized_by_data(graph: ir.Graph) -> set[str]:
    """The tensors whose shapes may depend on the data."""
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
    """The outputs that come after NMS."""
    chosen: set[ir.Value] = set()
    for node in graph:
        inside = [(op(inner), operator_of(inner)) for inner in all_nodes([node])]
        is_nms = any(kind == "NonMaxSuppression" or (o and o.family == "nms") for kind, o in inside)
        if is_nms or not chosen.isdisjoint(reads(node)):
            chosen.update(node.outputs)
    return [name_of(value) for value in graph.outputs if value in chosen]


def _fits_a_shape(value: ir.Value) -> bool:
    shape = value.shape
    if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64) or shape is None:
        return False
    return len(shape) <= 1 and all(isinstance(d, int) and d <= MAX_SHAPE_TENSOR for d in shape)
