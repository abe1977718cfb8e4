"""Seeded models of one node that TensorRT lacks, each with two feeds of different sizes."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from trtbuild.plugins.resize.coordinates import COORDINATES, CROP, ROUNDINGS


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: list
    twin: onnx.ModelProto | None = None
    """The same in ONNX's own spelling, if ONNX Runtime cannot run it."""

    def answers(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(
            (self.twin or self.model).SerializeToString(), options
        )
        names = [value.name for value in session.get_outputs()]
        return [dict(zip(names, session.run(None, feed), strict=True)) for feed in self.feeds]


def one_node(op_type, inputs, feeds, constants=None, outputs="y", opset=19, **attributes):
    """An axis is dynamic if the feeds differ in it. `_` is an input that is left out."""
    node = helper.make_node(
        op_type, [name.strip("_") for name in inputs.split()], outputs.split(), **attributes
    )
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [n if n == feeds[-1][name].shape[a] else f"{name}{a}" for a, n in enumerate(x.shape)],
        )
        for name, x in feeds[0].items()
    ]
    weights = [onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    graph = helper.make_graph([node], "one", declared, results, weights)
    opsets = [helper.make_opsetid(*pair) for pair in ({node.domain: 1} | {"": opset}).items()]
    return Case(helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds)


def numbers(random, shape, dtype="float32"):
    if dtype == "float32":
        return random.standard_normal(shape, np.float32)
    return random.integers(*{"uint8": (0, 256), "bool": (0, 2)}.get(dtype, (-3, 4)), shape).astype(
        dtype
    )


def pick(random, options):
    return options[random.integers(len(options))]


def scatter(random, seed):
    reduction, dtype = (
        ("add", "max", "mul", "min")[seed // 2 % 4],
        ("float32", "int64", "int32")[seed % 3],
    )
    shape, feeds = random.integers(2, 8, random.integers(1, 5)), []
    axis, depth = int(random.integers(-len(shape), len(shape))), random.integers(len(shape)) + 1
    for rows in (19, pick(random, [0, 1, 31])):
        if seed % 2:
            at = random.integers(-shape[:depth], shape[:depth], (rows, depth))
            given = (rows, *shape[depth:])
        else:
            given = shape - 1
            given[axis] = rows
            at = random.integers(-shape[axis], shape[axis], given)
        feeds.append(
            {"x": numbers(random, shape, dtype), "at": at, "u": numbers(random, given, dtype)}
        )
    kind, more = ("ScatterND", {}) if seed % 2 else ("ScatterElements", {"axis": axis})
    return one_node(kind, "x at u", feeds, reduction=reduction, **more)


def window(random, rank):
    """Return a kernel's shape, and its other attributes."""
    shape, strides, dilations = (random.integers(1, top, rank).tolist() for top in (4, 4, 3))
    pads = random.integers(0, shape * 2).tolist()
    return shape, {"strides": strides, "dilations": dilations, "pads": pads}


def positions(image, shape, strides, dilations, pads):
    padded = image + np.reshape(pads, (2, -1)).sum(0)
    return ((padded - np.multiply(dilations, np.subtract(shape, 1)) - 1) // strides + 1).tolist()


def col2im(random, seed):
    (block, attributes), image = window(random, rank := seed % 3 + 1), random.integers(5, 12, rank)
    if rank != 2:  # There ONNX Runtime differs from ONNX's own reference.
        attributes["dilations"] = [1] * rank
    size = 2 * math.prod(block), math.prod(positions(image, block, **attributes))
    feeds = [{"x": numbers(random, (batch, *size))} for batch in (1, 3)]
    return one_node(
        "Col2Im", "x image block", feeds, {"image": image, "block": block}, **attributes
    )


def max_pool(random, seed):
    shape, attributes = window(random, rank := seed % 3 + 1)
    attributes |= {"ceil_mode": seed % 2, "storage_order": int(random.integers(2))}
    if seed % 4 == 2:
        strides = np.minimum(attributes["strides"], shape).tolist()
        attributes = {
            "strides": strides,
            "auto_pad": pick(random, ["SAME_UPPER", "SAME_LOWER", "VALID"]),
        }
    sizes = random.integers(5, 12, (2, rank))
    feeds = [{"x": np.round(2 * numbers(random, (2, 3, *size)))} for size in sizes]
    return one_node("MaxPool", "x", feeds, outputs="y at", kernel_shape=shape, **attributes)


def max_unpool(random, seed):
    rank, feeds = seed % 3 + 1, []
    for size in (3, 5):
        x = numbers(random, (2, 3, *[size] * rank))
        feeds.append({"x": x, "at": random.integers(0, 2 * x.size, x.shape)})
    given = {"shape": [2, 3, *[13] * rank]} if seed % 2 else {}
    attributes = {
        "kernel_shape": [3] * rank,
        "strides": [2] * rank,
        "pads": [1] * rank + [0] * rank,
    }
    return one_node("MaxUnpool", " ".join(["x at", *given]), feeds, given, **attributes)


def nonzero(random, seed):
    dtype, inner = ("float32", "bool", "int64")[seed % 3], random.integers(1, 6, seed % 4)
    feeds = [{"x": numbers(random, (rows, *inner), dtype)} for rows in (111, 19)]
    feeds.append({"x": np.zeros_like(feeds[1]["x"])})
    return one_node("NonZero", "x", feeds, opset=(9, 19)[seed % 2])


def compress(random, seed):
    axis = ({}, {"axis": 0}, {"axis": -1})[seed % 3]
    feeds = [
        {"x": numbers(random, (rows, 7)), "keep": random.random(length) < share}
        for rows, length, share in ((19, 5, 0.7), (5, 40, 0.5), (9, 9, 0))
    ]
    return one_node("Compress", "x keep", feeds, **axis)


def deform(random, seed):
    """ONNX's spelling, MMCV's and MMDeploy's in turn."""
    (shape, attributes), (groups, offset_groups) = (
        window(random, 2),
        random.choice([1, 2, 3], 2).tolist(),
    )
    top, left = attributes["pads"][:2]
    attributes["pads"] = [top, left] * 2 if seed % 3 else attributes["pads"]
    has_mask, has_bias, feeds = seed % 2, seed % 4 < 2, []
    for batch, *image in ((1, 9, 11), (3, 13, 8)):
        size, taps = (
            positions(np.array(image), shape, **attributes),
            math.prod(shape) * offset_groups,
        )
        feeds.append({"x": numbers(random, (batch, 12, *image))})
        feeds[-1]["offset"] = 2 * numbers(random, (batch, 2 * taps, *size))
        feeds[-1] |= {"mask": numbers(random, (batch, taps, *size))} if has_mask else {}
    weights = {"w": numbers(random, (6, 12 // groups, *shape))}
    weights |= {"b": numbers(random, 6)} if has_bias else {}
    inputs = f"x w offset {'b' if has_bias else '_'}{' mask' * has_mask}"
    own = one_node(
        "DeformConv", inputs, feeds, weights, group=groups, offset_group=offset_groups, **attributes
    )
    if seed % 3 == 0:
        return own
    case = one_node(
        f"MMCV{'Modulated' * has_mask}DeformConv2d", f"x offset{' mask' * has_mask} w{' b' * has_bias}",
        feeds, weights, opset=11, domain=("mmcv", "mmdeploy")[seed % 3 - 1],
        stride=attributes["strides"], dilation=attributes["dilations"],
        padding=[top, left] if seed % 3 == 1 else [top, top, left, left],
        groups=groups, deform_groups=offset_groups,
    )  # fmt: skip
    return Case(case.model, feeds, own.model)


def _resize(random, mode, how, dtype="float32", **attributes):
    """`how` is the input that sizes it: `sizes`, `scales`, or scales that are `fed`."""
    kind = attributes.setdefault("coordinate_transformation_mode", pick(random, COORDINATES))
    axes = pick(random, [None, [2, 3], [3, 2]]) if how != "policy" else [2, 3]
    whole = (lambda last, fill: last) if axes else lambda last, fill: [*fill, *last]
    feeds = [
        {"x": numbers(random, (2, 3, *size), dtype)} for size in random.integers(5, 30, (2, 2))
    ]
    factors = [0.25, 0.4, 0.5, 0.7, 1, 1.02, 1.5, 2, 3.3]
    scales = [np.float32(whole(random.choice(factors, 2), [1, 1])) for _ in feeds]
    constants, inputs = {"scales": scales[0]}, "x roi scales"
    if how == "fed":
        constants, feeds = {}, [feed | {"scales": s} for feed, s in zip(feeds, scales, strict=True)]
    elif how != "scales":
        sizes = random.integers(1 if how == "sizes" else 9, 40, 2)
        constants, inputs = {"sizes": whole(sizes, [2, 3])}, "x roi _ sizes"
    if how == "policy":
        attributes["keep_aspect_ratio_policy"] = pick(random, ["not_larger", "not_smaller"])
    if kind == CROP:
        starts, ends = random.uniform(-0.2, 0.4, 2), random.uniform(0.6, 1.2, 2)
        constants["roi"] = np.float32([*whole(starts, [0, 0]), *whole(ends, [1, 1])])
        attributes["extrapolation_value"] = 7.0
    if mode == "cubic" or attributes.get("antialias"):
        attributes |= {
            "exclude_outside": int(random.integers(2)),
            "cubic_coeff_a": pick(random, [-0.5, -0.75]),
        }
    inputs = inputs if kind == CROP else inputs.replace("roi", "_")
    return one_node("Resize", inputs, feeds, constants, mode=mode, axes=axes, **attributes)


def antialias(random, seed):
    how, dtype = ("sizes", "scales", "policy")[seed % 3], "uint8" if seed % 5 == 4 else "float32"
    return _resize(random, ("linear", "cubic")[seed % 2], how, dtype, antialias=1)


def resize(random, seed):
    mode, how = ("nearest", "linear", "cubic")[seed % 3], ("policy", "sizes")[seed % 2]
    kinds = COORDINATES if how == "policy" else [CROP, "half_pixel_symmetric"]
    kind, rounding = pick(random, kinds), pick(random, ROUNDINGS[:-1])
    return _resize(random, mode, how, coordinate_transformation_mode=kind, nearest_mode=rounding)


def fed_scales(random, seed):
    mode = ("nearest", "linear", "cubic")[seed % 3]
    if seed % 6 in (3, 4):  # The two spellings that have no roi.
        factors = (1.5, 2) if seed % 2 else (0.7, 2.5)
        x = numbers(random, (1, 2, 9, 11))
        feeds = [{"x": x, "scales": np.float32([1, 1, k, 3])} for k in factors]
        kind, opset = ("Upsample", 9) if seed % 2 else ("Resize", 10)
        return one_node(
            kind, "x scales", feeds, opset=opset, mode=("nearest", "linear")[seed // 6 % 2]
        )
    return _resize(random, mode, "fed", nearest_mode=pick(random, ROUNDINGS[:-1]))


MAKERS = {
    maker.__name__: maker
    for maker in (
        scatter, col2im, max_pool, max_unpool, nonzero, compress, deform, antialias, resize,
        fed_scales,
    )
}  # fmt: skip


def case(kind, seed):
    return MAKERS[kind](np.random.default_rng(seed), seed)
