"""Tests and remedies for the faults in windows, padding, slicing and sampling."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect, region
from trtbuild.compiler.analysis.shape_rules import TO_THE_END
from trtbuild.compiler.passes.faults.arithmetic import Results
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.model.emit import Emitter


def _window(site: Site) -> tuple[list[int], list[int], list[int]]:
    """Return each axis's reach and stride, and the pads."""
    kernel = site.attribute("kernel_shape") or site.dims(site.input(1))[2:]
    ones = [1] * len(kernel)
    pairs = zip(kernel, site.attribute("dilations", ones), strict=True)
    reaches = [(size - 1) * dilation + 1 for size, dilation in pairs]
    return (
        reaches,
        [*site.attribute("strides", ones)],
        [*site.attribute("pads", [0, 0] * len(ones))],
    )


def _counts_padding(site: Site) -> bool:
    return bool(site.attribute("count_include_pad"))


def may_overhang(site: Site) -> bool:
    """Return whether a window may start in the padding, or count more of it than there is."""
    if not site.attribute("ceil_mode") or "SAME" in site.attribute("auto_pad", ""):
        return False
    reaches, strides, pads = _window(site)
    return any(
        stride + pad > reach or (stride > 1 and _counts_padding(site))
        for reach, stride, pad in zip(reaches, strides, pads[len(reaches) :], strict=True)
    )


def pool_rounding_down(site: Site, emit: Emitter) -> Results:
    """Round down instead. Uncounted padding, up to one short of a window, gives the same."""
    (reaches, strides, pads), x = _window(site), site.x
    before, after = pads[: len(reaches)], pads[len(reaches) :]
    ends = [min(p + s, r) - 1 for r, s, p in zip(reaches, strides, after, strict=True)]
    changes: dict[str, object] = {"ceil_mode": None, "auto_pad": None, "pads": [*before, *ends]}
    if _counts_padding(site):
        x = emit("Pad", x, [0, 0, *before, 0, 0, *after]) if any(pads) else x
        beyond = [end - pad for end, pad in zip(ends, after, strict=True)]
        expect(min(beyond) >= 0, "its padding is as wide as its window")
        changes |= {"count_include_pad": 0, "pads": [0] * len(before) + beyond}
    return site.again(emit, x, **changes)


def _cropping(site: Site) -> list[int] | None:
    """Return how far short of its full size each axis of a ConvTranspose is, if fixed."""
    reaches, strides, _ = _window(site)
    extras = site.attribute("output_padding", [0] * len(reaches))
    wanted = site.attribute("output_shape")[-len(reaches) :]
    axes = zip(site.dims()[2:], strides, reaches, extras, wanted, strict=True)
    totals = [(size - 1) * stride + reach + extra - out for size, stride, reach, extra, out in axes]
    numbers = [total for total in totals if isinstance(total, int)]
    return numbers if numbers == totals else None


def crops_unevenly(site: Site) -> bool:
    if not site.attribute("output_shape") or "SAME" in site.attribute("auto_pad", ""):
        return False
    return any(total > 0 and total % 2 for total in _cropping(site) or [1])


def explicit_pads(site: Site, emit: Emitter) -> Results:
    totals = _cropping(site) or []
    expect(totals and min(totals) >= 0, "its pads are not fixed")
    pads = [total - total // 2 for total in totals] + [total // 2 for total in totals]
    return site.again(emit, *site.node.inputs, output_shape=None, auto_pad=None, pads=pads)


def wraps_and_may_crop(site: Site) -> bool:
    return site.attribute("mode") == "wrap" and ((p := site.constant(1)) is None or p.min() < 0)


def crop_then_wrap(site: Site, emit: Emitter) -> Results:
    pads, rest = site.input(1), site.node.inputs[2:]
    (cropped,) = emit.many("Pad", 1, site.x, emit("Min", pads, 0), *rest)
    return site.again(emit, cropped, emit("Max", pads, 0), *rest)


def _open_ends(site: Site) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    steps = site.constant(4)
    ends = None if steps is None or steps.min() > 0 else site.constant(2)
    return (
        np.zeros(1, bool)
        if ends is None or steps is None
        else np.isin(ends, TO_THE_END) & (steps < 0)
    )


def steps_back_to_no_end(site: Site) -> bool:
    return bool(_open_ends(site).any())


def end_before_the_start(site: Site, emit: Emitter) -> Results:
    ends = np.asarray(site.constant(2))
    ends = np.where(_open_ends(site), np.iinfo(ends.dtype).min, ends).astype(ends.dtype)
    return site.again(emit, *site.node.inputs[:2], ends, *site.node.inputs[3:])


def names_its_default_mode(site: Site) -> bool:
    return bool(site.attribute("mode") == "linear")


def default_mode(site: Site, emit: Emitter) -> Results:
    return site.again(emit, *site.node.inputs, mode=None)


def may_meet_ties(site: Site) -> bool:
    """Return whether a nearest Resize of a fixed size has a coordinate between two pixels."""
    place = site.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = site.attribute("nearest_mode", "round_prefer_floor")
    if site.attribute("mode", "nearest") != "nearest" or place == "tf_crop_and_resize":
        return False
    if site.opset < 11 or (place, rounding) == ("asymmetric", "floor"):
        return False
    known = site.sizes()
    sizes = zip(known.dims.get(site.x, ()), known.dims.get(site.node.outputs[0], ()), strict=False)
    changed = [pair for pair in sizes if pair[0] != pair[1]]
    if not changed or not all(isinstance(size, int) for pair in changed for size in pair):
        return False
    is_whole = all(new // old * old == new for old, new in changed)
    return not (is_whole and "half_pixel" in place and rounding.startswith("round"))


def gather_pixels(site: Site, emit: Emitter) -> Results:
    """Gather the pixels that ONNX Runtime takes, which it is asked for."""
    result, before, after = site.x, site.dims(), site.dims(site.node.outputs[0])
    scales = site.constant(2) if site.input(3) is None else None
    expect(site.input(3) or scales is not None, "its scales are not fixed")
    listed = [axis % len(before) for axis in site.attribute("axes", range(len(before)))]
    expect(site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps a ratio")
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        scale = None if scales is None or axis not in listed else scales[listed.index(axis)]
        if old != new or scale not in (None, 1):
            expect(isinstance(old, int) and isinstance(new, int), "its size is not fixed")
            result = emit("Gather", result, _sources(site, old, new, scale), axis=axis)
    return [result]


def _sources(site: Site, old: object, new: object, scale: object) -> list[int]:
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([None]))
    given = np.array([new], np.int64) if scale is None else np.array([scale], np.float32)
    target = ir.val("target", const_value=ir.tensor(given))
    attributes = {name: a.value for name, a in site.node.attributes.items() if name != "axes"}
    node = ir.node("Resize", [x, None, *[None] * (scale is None), target], attributes)
    node.outputs[0].name = "y"
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=[target])
    graph.opset_imports[""] = max(site.opset, 13)
    run = region(ir.Model(graph, ir_version=10), [x], node.outputs[0])
    return [*map(int, run([np.arange(old)]))]  # type: ignore[call-overload]
