"""The test and remedy for Resizes of one tensor, which TensorRT's compiler mixes up."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.passes.faults.arithmetic import Results
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import Size, exact_quotient

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_SPACES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _scales(site: Site) -> Array | None:
    return None if site.input(3) else site.constant(1 if site.opset < 11 else 2)


def _space(site: Site) -> str:
    return str(site.attribute("coordinate_transformation_mode", "half_pixel"))


def _is_multiple(old: Size, new: Size) -> bool:
    if isinstance(old, int) and isinstance(new, int):
        return old == 0 or new % old == 0
    return exact_quotient(new, old) is not None


def scales_by_a_fraction_beside_others(site: Site) -> bool:
    if sum(op(user) == "Resize" for user in site.x.consumers()) < 2:
        return False
    is_plain = site.attribute("mode") != "cubic" and _space(site) in _SPACES
    is_plain &= not site.attribute("antialias") and site.dtype.is_floating_point()
    if site.input(3):
        is_plain &= site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        known = site.sizes().dims
        pairs = zip(known.get(site.x, ()), known.get(site.node.outputs[0], ()), strict=False)
        return is_plain and not all(_is_multiple(old, new) for old, new in pairs)
    return is_plain and (scales := _scales(site)) is not None and bool((scales % 1).any())


def gather_each_axis(site: Site, emit: Emitter) -> Results:
    x, sizes, scales, real = site.x, site.input(3), _scales(site), emit.typed(_FLOAT)
    rank = len(site.dims() if scales is None or site.attribute("axes") else scales)
    for index, axis in enumerate(site.attribute("axes", range(rank))):
        old = emit.cast(emit.length(site.x, axis), _FLOAT)
        if scales is not None:
            if scales[index] == 1:
                continue
            scale = emit.value(scales[index])
            new = emit.cast(real("Mul", old, scale), _INT64)
        else:
            if site.dims()[axis] == site.dims(site.node.outputs[0])[axis]:
                continue
            new = emit("Gather", sizes, index)
            scale = emit("Div", emit.cast(new, _FLOAT), old)
        at, last = emit.cast(emit("Range", 0, new, 1), _FLOAT), real("Sub", old, 1)
        at = _coordinates(site, real, at, scale, last, real("Sub", emit.cast(new, _FLOAT), 1))
        at = real("Min", real("Max", at, 0), last)
        if site.attribute("mode") != "linear":
            x = emit("Gather", x, emit.cast(_nearest(site, real, at), _INT64), axis=axis)
            continue
        ends = emit("Floor", at), emit("Ceil", at)
        a, b = (emit("Gather", x, emit.cast(end, _INT64), axis=axis) for end in ends)
        share = emit.reshape(emit("Sub", at, ends[0]), -1, *[1] * (rank - 1 - axis % rank))
        weights = (emit.cast(weight, site.dtype) for weight in (real("Sub", 1, share), share))
        x = emit("Add", *(emit("Mul", *pair) for pair in zip((a, b), weights, strict=True)))
    return [x]


def _coordinates(
    site: Site, real: Emitter, at: ir.Value, scale: ir.Value, old_last: ir.Value, new_last: ir.Value
) -> ir.Value:
    if _space(site) == "asymmetric":
        return real("Div", at, scale)
    if _space(site) == "align_corners":
        return real("Div", real("Mul", at, old_last), real("Max", new_last, 1))
    at = real("Sub", real("Div", real("Add", at, 0.5), scale), 0.5)
    return at if _space(site) == "half_pixel" else real("Mul", at, real("Min", new_last, 1))


def _nearest(site: Site, real: Emitter, at: ir.Value) -> ir.Value:
    kind, shift = {
        "floor": ("Floor", 0),
        "ceil": ("Ceil", 0),
        "round_prefer_floor": ("Ceil", -0.5),
        "round_prefer_ceil": ("Floor", 0.5),
    }[site.attribute("nearest_mode", "round_prefer_floor")]
    return real(kind, real("Add", at, shift))
