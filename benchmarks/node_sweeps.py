"""What ONNX's node tests leave out: attributes in combination, large integers, ties and loops.

A sweep is one model, with an output for each spelling that ONNX Runtime accepts.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from tests.models import noise

_LOOP = """Loop<body = b (int64 i, bool go, float[4] h) => (bool more, float[4] next {}) {{
    next = Mul(h, half)  m = ReduceMax<keepdims=0>(next)  more = {}  step = Identity(next) }}>"""


def _each(template: str, *choices) -> list[str]:
    """A choice is a collection, or words in a string."""
    lists = (choice.split() if isinstance(choice, str) else choice for choice in choices)
    return [template.format(*chosen) for chosen in itertools.product(*lists)]


def _windows() -> Iterator[tuple]:
    x = {"x": noise(1, 2, 7, 8)}
    geometry = _each(
        "kernel_shape=[{0},{0}], strides=[{1},{1}], ceil_mode=1, pads={2}",
        (1, 2, 3),
        (2, 3),
        ("[0,0,0,0]", "[1,1,1,1]", "[0,0,1,1]"),
    )
    geometry += _each(
        'kernel_shape=[{0},{0}], strides=[2,2], auto_pad="{1}"',
        (2, 3),
        ("SAME_UPPER", "SAME_LOWER"),
    )
    geometry += _each("kernel_shape=[3,3], strides=[2,2], pads={}", ("[0,1,2,0]", "[1,1,1,1]"))
    geometry += _each("kernel_shape=[2,2], strides=[2,2], dilations=[2,2], ceil_mode={}", (0, 1))
    for name, start in {
        "max": "MaxPool<",
        "average": "AveragePool<",
        "average_with_pads": "AveragePool<count_include_pad=1, ",
        "lp": "LpPool<",
    }.items():
        yield f"pool_{name}", 22, x, [f"{start}{each}>(x)" for each in geometry], {}
    pads = ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "pads=[0,1,2,0]")
    weights = {"odd": noise(2, 2, 3, 3), "even": noise(2, 2, 2, 4)}
    yield (
        "conv",
        17,
        x,
        _each("Conv<strides=[{0},{0}], {1}>(x, {2})", (1, 2), pads, weights),
        weights,
    )
    pads += ("output_shape=[14,17]", "output_padding=[1,0], pads=[1,1,1,1]")
    lines = _each("ConvTranspose<strides=[2,2], {}>(x, {})", pads, weights)
    yield "conv_transpose", 17, x, lines, weights


def _sampling() -> Iterator[tuple]:
    x = {"x": noise(1, 2, 6, 7)}
    targets = {
        "up": np.float32([1, 1, 2, 1.7]),
        "down": np.float32([1, 1, 0.5, 0.6]),
        "size": [1, 2, 9, 1],
    }
    spaces = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric"
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    for mode in ('"linear"', '"cubic"', *(f'"nearest", nearest_mode="{r}"' for r in roundings)):
        lines = _each(
            f'Resize<mode={mode}, coordinate_transformation_mode="{{}}">(x, "", {{}})',
            spaces,
            ("up", "down", '"", size'),
        )
        yield "resize_" + re.findall(r"\w+", mode)[-1], 19, x, lines, targets
    grid = x | {"grid": noise(1, 4, 5, 2, seed=1)}
    for opset, modes in ((16, "bilinear nearest bicubic"), (20, "linear nearest cubic")):
        template = 'GridSample<mode="{}", padding_mode="{}", align_corners={}>(x, grid)'
        lines = _each(template, modes, ("zeros", "border", "reflection"), (0, 1))
        yield f"grid_sample_{opset}", opset, grid, lines, {}
    pads = {"more": [0, 0, 2, 1, 0, 0, 0, 3], "less": [0, 0, -1, 2, 0, 0, 1, -2]}
    lines = _each('Pad<mode="{}">(x, {})', ("constant", "edge", "reflect", "wrap"), pads)
    yield "pad", 19, x, lines, pads


def _integers() -> Iterator[tuple]:
    random = np.random.default_rng(0)
    lines = _each("{}(x, y)", "Add Sub Mul Div Mod Max Min BitwiseAnd BitwiseXor MatMul")
    lines += ["Mod<fmod=1>(x, y)", "Div(x, n)", "Mod(x, n)", "Clip(x, n)", "CumSum(x, axis)"]
    lines += _each("{}(x, near)", "Equal Less GreaterOrEqual Max Sub Sum")
    lines += _each("{}(x)", "Abs Neg Sign Relu Trilu ReduceSum ReduceMax ReduceMin")
    lines += ["ReduceMean(x)", "ReduceL1(x)", "Pow(y, two)", "ArgMax(close)", "ArgMin(close)"]
    lines += ["TopK(close, k) 2", "Where(flags, x, near)", "Pad(x, pads, n)", "ReduceProd(y, k)"]
    lines += _each("Cast<to={}>(x)", (1, 6, 7, 9))
    for dtype, bits in (("int64", 50), ("int32", 27)):
        x = random.integers(-(2**bits), 2**bits, (4, 4), dtype)
        x[0, 0] = 2 ** (bits - 2)
        feed = {
            "x": x,
            "y": random.choice([-7, -3, 2, 5], (4, 4)).astype(dtype),
            "near": x + random.integers(-1, 2, (4, 4), dtype),
            "close": 2**bits + random.permutation(16).reshape(4, 4).astype(dtype),
            "flags": random.random((4, 4)) < 0.5,
        }
        constants = {"n": np.array(1000003, dtype), "two": np.array(2, dtype), "axis": 1}
        yield dtype, 18, feed, lines, constants | {"k": [1], "pads": [1, 0, 0, 1]}


def _values() -> Iterator[tuple]:
    x = np.float32([[-200, -2.5, -1.5, -0.5], [0, 0.25, 0.5, 2.5]])
    names = "Round Floor Ceil Sign Softplus Softsign Sigmoid Tanh Erf Elu Selu Celu Mish HardSwish"
    lines = _each("{}({})", f"{names} LogSoftmax ReduceLogSumExp", ("x", "large"))
    lines += [*_each("Cast<to={}>(x)", (6, 7, 9)), "Mod<fmod=1>(x, three)", "Pow(x, three)"]
    lines += ["Clip(x, three, one)", "Pow(x, two)", "Pow(x, zero)", "Asinh(x)", "Sin(large)"]
    numbers = {"three": np.float32(3), "one": np.float32(1), "two": 2, "zero": np.float32(0)}
    yield "floats", 18, {"x": x, "large": x * -400}, lines, numbers
    ties = {"x": np.float32(np.random.default_rng(0).integers(0, 3, (3, 40)))}
    lines = _each("{}<axis=1, select_last_index={}>(x)", ("ArgMax", "ArgMin"), (0, 1))
    lines += [*_each("TopK<largest={}>(x, k) 2", (0, 1)), "Hardmax(x)"]
    yield "ties", 17, ties, lines, {"k": [7]}
    for opset in (11, 13):
        lines = _each("{}<axis={}>(x)", ("Softmax", "LogSoftmax", "Hardmax"), (0, 1, -1))
        yield f"softmax_{opset}", opset, {"x": noise(2, 3, 4)}, lines, {}


def _indices() -> Iterator[tuple]:
    feed = {"x": noise(5, 5), "i": np.int64([[-1, 0], [2, -3]]), "u": noise(2, 2), "v": noise(2)}
    ends = {"before": [-10], "last": [-1], "past": [2**63 - 1], "none": [-(2**63)], "two": [2]}
    lines = _each("Slice(x, {}, {}, last, {})", ends, ("none", "past"), ("last", "two"))
    lines += ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterND(x, i, v)"]
    lines += ["ScatterElements(x, i, u)", "OneHot(i, two, v)", "Split<num_outputs=3>(x) 3"]
    lines += ["ReduceSum<noop_with_empty_axes=1>(x)", "ReduceL2<noop_with_empty_axes=1>(x)"]
    yield "indices", 18, feed, lines, ends


def _recurrences() -> Iterator[tuple]:
    feed = {"x": noise(5, 3, 4), "lengths": np.int32([5, 2, 3])}
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        shapes = {"w": (6 * gates, 4), "r": (6 * gates, 6), "b": (12 * gates,)}
        weights = {f"{k}{n}": noise(n, *s, scale=0.5) for k, s in shapes.items() for n in (1, 2)}
        ways = [("reverse", 1, ""), ("bidirectional", 2, ""), ("forward", 1, ", clip=0.3")]
        ways += [("forward", 1, ", linear_before_reset=1"), ("forward", 1, ", input_forget=1")]
        lines = [
            f'{name}<hidden_size=6, direction="{way}"{more}>(x, w{n}, r{n}, b{n}{lengths}) 2'
            for way, n, more in ways
            for lengths in ("", ", lengths")
        ]
        yield name.lower(), 17, feed, lines, weights
        line = f"{name}<hidden_size=6>(x, w1, r1) 2"
        yield f"{name.lower()}_at_batch_1", 17, {"x": noise(5, 1, 4)}, [line], weights
    constants = {
        "half": np.float32(0.5),
        "most": 20,
        "few": 2,
        "never": 0,
        "yes": True,
        "no": False,
    }
    for name, scan in (("state", ""), ("scan", ", float[4] step")):
        for way, more in (("until", "Greater(m, half)"), ("counted", "Identity(go)")):
            for start in ("most, yes", "few, yes", 'most, ""', '"", yes', "most, no", "never, yes"):
                if start != '"", yes' or way == "until":
                    line = f"{_LOOP.format(scan, more)}({start}, x) {1 + bool(scan)}"
                    label = "_".join(re.findall(r"\w+", start))
                    x = {"x": np.float32([1, 6, 2, 3])}
                    yield f"loop_{name}_{way}_{label}", 17, x, [line], constants


def _model(opset: int, feed: dict, lines: list[str], constants: dict) -> onnx.ModelProto:
    """A number after a line says how many outputs it has. They are named after the line."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> m () => () {{}}'
    )
    for line in lines:
        call, count = re.fullmatch(r"(?s)(.*\)) ?(\d*)", line).groups()
        node = onnx.parser.parse_node(f"y = {call}")
        label = "Loop" if "body" in call else re.sub('[ "]', "", call)
        node.output[:] = [f"{label}{n or ''}" for n in range(int(count or 1))]
        model.graph.node.append(node)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    model.graph.input.extend(_described(name, x) for name, x in feed.items())
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def _described(name: str, x: np.ndarray) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, x.shape)


def _answers(model: onnx.ModelProto, feed: dict) -> dict | None:
    try:
        results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    except Exception:  # Its exceptions have no common base.
        return None
    return {output.name: x for output, x in zip(model.graph.output, results, strict=True)}


def sweeps() -> dict:
    """Each one's model, its inputs by name, and ONNX Runtime's outputs by name."""
    onnxruntime.set_default_logger_severity(4)
    found = {}
    for kind in (_windows, _sampling, _integers, _values, _indices, _recurrences):
        for name, opset, feed, lines, constants in kind():
            valid = [x for x in lines if _answers(_model(opset, feed, [x], constants), feed)]
            model = _model(opset, feed, valid, constants)
            expected = _answers(model, feed)
            for output, (label, x) in zip(model.graph.output, expected.items(), strict=True):
                output.CopyFrom(_described(label, x))
            found[f"sweep_{name}"] = model, feed, expected
    return found
