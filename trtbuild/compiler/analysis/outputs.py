"""The shapes of a model's outputs, as far as its profiles settle them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.model.structure import op, signature
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.symbolic import Expr, Size, linear_terms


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


def extends_an_input(model: ir.Model) -> bool:
    """Return whether some output is an input made longer, as a decoder's cache is."""
    inputs = [value for value in model.graph.inputs if value.shape and not value.shape.is_static()]
    if len(inputs) < 2 or not any(op(node) == "Concat" for v in inputs for node in _users(v)):
        return False
    sizes = shapes_of(model)
    ends = [v for graph in model.graphs() for v in graph.outputs if v in sizes.dims]
    for before, after in ((sizes.dims[a], sizes.dims[b]) for a in inputs for b in ends):
        changed = [(old, new) for old, new in zip(before, after, strict=False) if old != new]
        if len(before) == len(after) and len(changed) == 1:
            old, new = changed[0]
            if isinstance(old, Expr) and (linear_terms(new) or ({},))[0].get(old) == 1:
                return True
    return False


def _users(value: ir.Value) -> list[ir.Node]:
    users = value.consumers()
    return [
        *users,
        *(n for user in users if op(user) == "Cast" for n in user.outputs[0].consumers()),
    ]
