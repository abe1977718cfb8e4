"""The layers that may be quantised, and why the others may not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.calibration.calibrator import CHANNEL_AXES
from trtbuild.compiler.analysis.matching import inputs_of, is_private
from trtbuild.compiler.analysis.work import is_product
from trtbuild.compiler.fusions.quantised.products import why_not_ours
from trtbuild.compiler.unit import Unit
from trtbuild.model.dependence import made_from_data, reads_contents
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import ancestors, collected_as, constant, is_named, op, reads
from trtbuild.plugins.norm.embedding import Embedding
from trtbuild.shapes.feeds import Array

_NARROWEST = 16
"""Tensor cores take this many channels at a time."""


@dataclass(frozen=True)
class Layer:
    """A product with weights, or the sum of a convolution and a skip connection."""

    node: ir.Node
    index: int = 0
    """Of the operand that is quantised as it comes."""

    @property
    def input(self) -> ir.Value:
        return inputs_of(self.node)[self.index]

    @property
    def key(self) -> str:
        """What it is known by in every build of the model."""
        return collected_as(self.node.outputs[0])[0]

    @property
    def is_skip(self) -> bool:
        return op(self.node) == "Add"

    @property
    def product(self) -> ir.Node | None:
        """Its node, or the convolution that a skip connection is added to."""
        return inputs_of(self.node)[1 - self.index].producer() if self.is_skip else self.node

    @property
    def weights(self) -> Array | None:
        return None if self.is_skip else constant(self.node.inputs[1])

    @property
    def axis(self) -> int:
        """Of its input's channels."""
        return CHANNEL_AXES.get(op(self.node), 1)

    @property
    def weight_axes(self) -> tuple[int, int]:
        """Those of the input's channels and of the result's."""
        is_turned = op(self.node) == "Conv" or self.node.attributes.get_int("transB")
        return (1, 0) if is_turned else (0, 1)

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)


def find_layers(graph: ir.Graph) -> Iterator[Layer]:
    live, depths = made_from_data(graph), dict[ir.Value, int]()
    for node in graph:
        depth = max((depths.get(value, 0) for value in reads(node)), default=0)
        depths.update(dict.fromkeys(node.outputs, depth + (op(node) == "Conv")))
        if op(node) in CHANNEL_AXES and node.outputs[0] in live:
            yield Layer(node)
        elif op(node) == "Add" and live.issuperset(given := inputs_of(node)):
            skip, main = sorted(given, key=lambda value: depths.get(value, 0))
            if op(main.producer()) == "Conv" and is_private(main) and skip is not main:
                yield Layer(node, given.index(skip))


def reads_a_signal(layer: Layer) -> bool:
    """Return whether pixels, samples or features reach it from an input, through no product.

    Their fine differences carry what the model needs, and no layer has drawn those out yet.
    """

    def is_passed(node: ir.Node) -> bool:
        looks_up = op(node) == "Gather" or isinstance(operator_of(node), Embedding)
        return reads_contents(node) and not is_product(node) and not looks_up

    sources = ancestors([layer.input], is_passed)
    makers = filter(None, (value.producer() for value in sources))
    return not any(map(is_product, makers)) and any(value.is_graph_input() for value in sources)


def unsuited(layer: Layer, unit: Unit) -> str | None:
    """Return why quantising it would gain nothing, or not build."""
    node, weights, sizes = layer.node, layer.weights, unit.shapes
    if is_named(node.outputs, unit.on_host):
        return "it runs on the host"
    if layer.is_skip:
        return None
    if op(inputs_of(node)[1].producer()) == "DequantizeLinear":
        return "its weights are quantised already"
    if weights is None or constant(layer.input) is not None:
        return "its second operand is not a weight"
    if not np.isfinite(weights).all():
        return "its weights are not finite"
    if layer.axis == -1 and (weights.ndim != 2 or node.attributes.get_int("transA")):
        return "it is no product of rows with one matrix"
    if layer.groups > 1 and (unit.precision.levels != "int8" or op(node) != "Conv"):
        return f"TensorRT has no grouped {op(node)} in {unit.precision.name.upper()}"
    depth, width = (weights.shape[axis] for axis in layer.weight_axes)
    if min(depth * layer.groups, width) < _NARROWEST:
        return f"it has fewer than {_NARROWEST} channels"
    if unit.precision.levels != "int8" and layer.axis == 1 and (depth % 16 or width % 16):
        return "an FP8 convolution needs channels in multiples of 16"
    if layer.axis == -1 and layer.input in sizes.dims:
        bounds = sizes.bounds(unit.profile)
        if all(bounds(size)[1] <= 1 for size in sizes.dims[layer.input][:-1]):
            return "it multiplies one row"
    return why_not_ours(node, weights.shape, sizes) if unit.policy.prefers("quantised") else None
