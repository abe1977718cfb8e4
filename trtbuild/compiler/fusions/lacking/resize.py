"""Resize that antialiases, crops, keeps the aspect ratio, or has scales that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.fusions.lacking.matcher import Matcher, checked, like
from trtbuild.compiler.unit import Unit
from trtbuild.model.dependence import made_from_data
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at
from trtbuild.plugins.resize.coordinates import CROP
from trtbuild.plugins.resize.resize import Resize

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _scales_at(node: ir.Node) -> int:
    """Return which input has the scales. Before opset 11 there is no roi."""
    return 1 if len(node.inputs) == 2 else 2


def _is_lacking(node: ir.Node, unit: Unit) -> bool:
    given = node.attributes
    if (
        given.get_int("antialias")
        or given.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return True
    if given.get_string("coordinate_transformation_mode") in (CROP, "half_pixel_symmetric"):
        return True
    scales = input_at(node, _scales_at(node))
    if scales is None or scales.is_initializer() or input_at(node, 3):
        return False
    return scales in made_from_data(unit.model.graph) and scales not in unit.shapes.contents


def _make(x: Operands, emit: Emitter, unit: Unit) -> Sequence[ir.Value]:
    node, image, at = x.node, inputs_of(x.node)[0], _scales_at(x.node)
    rank, target = len(x.dims[0]), input_at(node, 3)
    axes = [axis % rank for axis in x.attribute("axes") or range(rank)]
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    operator = like(node, Resize, axes=axes, **old if at == 1 else {})
    moving, scales = [*range(len(axes))], input_at(node, at)
    if target is not None and x.dims[3] != (0,):
        scales, sizes = _to_sizes(x, emit, axes, target)
        if scales is None and (wanted := x.numbers(3)):
            moving = [n for n in moving if wanted[n] != x.dims[0][axes[n]]] or moving[:1]
    else:
        assert scales is not None
        is_known = x.contents[at] is not None
        expect(is_known or unit.is_bundle, "its scales come from data, which only a bundle allows")
        sizes = emit.cast(emit("Mul", _sizes_of(emit, image, axes), scales), _INT64)
        if factors := x.numbers(at):
            moving = [n for n in moving if factors[n] != 1] or moving[:1]

    def picked(value: ir.Value, indices: list[int]) -> ir.Value:
        if (array := constant(value)) is not None:
            return emit.value(array[indices])
        return value if len(moving) == len(axes) else emit("Gather", value, indices)

    settings = [] if scales is None else [picked(scales, moving)]
    if operator.crops:
        roi = input_at(node, 1)
        expect(roi and x.dims[1] == (2 * len(axes),), "its roi does not have two ends an axis")
        assert roi is not None
        settings.insert(0, emit.cast(picked(roi, moving + [n + len(axes) for n in moving]), _FLOAT))
    operator = replace(operator, axes=tuple(axes[n] for n in moving))
    return checked(emit, operator, image, *settings, picked(sizes, moving))


def _sizes_of(emit: Emitter, image: ir.Value, axes: list[int]) -> ir.Value:
    return emit.cast(emit("Gather", emit("Shape", image), axes), _FLOAT)


def _to_sizes(
    x: Operands, emit: Emitter, axes: list[int], target: ir.Value
) -> tuple[ir.Value | None, ir.Value]:
    """Emit the scales, unless the sizes tell them, and the sizes that the policy leaves."""
    policy = x.attribute("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return None, target
    given = _sizes_of(emit, inputs_of(x.node)[0], axes)
    ratios = emit("Div", emit.cast(target, _FLOAT), given)
    scale = emit("ReduceMin" if policy == "not_larger" else "ReduceMax", ratios)
    scales = emit("Expand", scale, [len(axes)])
    scales.dtype = _FLOAT
    rounded = emit("Floor", emit("Add", emit("Mul", scales, given), np.float32(0.5)))
    return scales, emit.cast(rounded, _INT64)


MATCHER = Matcher("Resize Upsample", "resize", _make, _is_lacking)
