"""The shapes of a model's outputs, as far as its profiles settle them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.model.structure import signature
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.symbolic import Size


def output_specs(
    model: ir.Model, declared: Mapping[str, TensorSpec], profile: Ranges
) -> list[TensorSpec]:
    """Return the outputs, whose axes are numbers if fixed, or else have an input's name."""
    specs = signature(model.graph.outputs)
    if all(spec.static_shape() is not None for spec in specs):
        return specs
    sizes = shapes_of(model)
    bounds, names = sizes.bounds(profile), dict[Size, int | str]()
    for value, spec in zip(model.graph.inputs, signature(model.graph.inputs), strict=True):
        names |= dict(zip(sizes.dims[value], spec.shape or (), strict=True))

    def axis(dim: Size, given: int | str) -> int | str:
        low, high = bounds(dim)
        return low if low == high else names.get(dim, given if isinstance(given, str) else "?")

    for index, value in enumerate(model.graph.outputs):
        given = declared.get(specs[index].name, specs[index]).shape
        if (dims := sizes.dims.get(value)) is not None:
            known = given if given is not None and len(given) == len(dims) else ("?",) * len(dims)
            given = tuple(map(axis, dims, known))
        specs[index] = replace(specs[index], shape=given)
    return specs
