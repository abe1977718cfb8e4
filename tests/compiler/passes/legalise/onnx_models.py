"""Models of ONNX's own operators that TensorRT refuses, by name.

Each has its opset, its text, its constants, and its feeds. A build sees all but the last feed.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from tests import models
from tests.models import noise

NEWEST = 28
"""Its cases are skipped where ONNX Runtime is too old for it."""


@dataclass
class Case:
    opset: int
    inputs: str
    body: str
    """Its outputs are the tensors whose names start with y."""
    feeds: list
    constants: dict = field(default_factory=dict)
    precision: str = "fp32"

    def save(self):
        outputs = ", ".join(dict.fromkeys(re.findall(r"\by\w*(?=[\w, ]* = )", self.body)))
        path = models.save(
            f"({self.inputs}) => ({outputs}) {{ {self.body} }}", opset=self.opset, **self.constants
        )
        return path


def each(*calls):
    return "  ".join(f"y{number} = {call}" for number, call in enumerate(calls))


def floats(*dims, sizes=(2, 5, 3)):
    """Feeds for one input x, whose dims of None take each size in turn."""
    return [{"x": noise(*(dim or size for dim in dims), seed=size)} for size in sizes]


def integers(dtype, *shape, seed=0):
    """Numbers of every magnitude, with the type's extremes first."""
    random, info = np.random.default_rng(seed), np.iinfo(dtype)
    x = random.integers(info.min, info.max, shape, dtype, endpoint=True)
    x >>= (random.integers(0, info.bits, shape) * (random.random(shape) < 0.5)).astype(dtype)
    x.flat[:3] = np.roll(np.array([info.min, info.max, 1], dtype), seed)
    return x


def _pairs(dtype):
    def feed(n):
        x, z = (integers(dtype, n, 16, seed=n + k) for k in (0, 1))
        amounts = (np.arange(n * 16).reshape(n, 16) % (8 * x.itemsize + 3) - 1).astype(dtype)
        return {
            "x": x,
            "z": z,
            "d": np.where((z == 0) | (z == -1), 3, z).astype(dtype),
            "s": amounts,
        }

    return ", ".join(f"{dtype}[N,16] {name}" for name in "xzds"), [*map(feed, (2, 7, 5))]


def _types():
    bits = [
        "BitwiseNot(x)",
        *(f"Bitwise{k}(x, {v})" for k in ("And", "Or", "Xor") for v in ("z", "low")),
    ]
    shifts = [
        f'BitShift<direction="{way}">(x, {by})' for way in ("LEFT", "RIGHT") for by in ("s", "few")
    ]
    arithmetic = [
        f"{kind}(x, z)"
        for kind in ["Add", "Sub", "Mul", "Max", "Min", "Less", "GreaterOrEqual", "Equal"]
    ]
    arithmetic += ["Div(x, d)", "Mod(x, d)", "Cast<to=1>(x)", "Cast<to=9>(x)", "Transpose(x)"]
    arithmetic += [f"Cast<to={to}>(x)" for to in (2, 3, 5, 6, 12)] + ["Div(y0, few)"]
    for dtype in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        inputs, feeds = _pairs(dtype)
        constants = {"low": np.array(15, dtype), "few": np.array(3, dtype)}
        yield f"bits_{dtype}", Case(18, inputs, each(*bits), feeds, constants)
        yield f"shifts_{dtype}", Case(NEWEST, inputs, each(*shifts), feeds, constants)
        if dtype not in ("int32", "int64"):
            calls = [call for call in arithmetic if "16" not in dtype or call[:3] not in "Max Min"]
            yield f"arithmetic_{dtype}", Case(18, inputs, each(*calls), feeds, constants)
    pictures = [{"x": integers("uint8", 1, h, 8, 3)} for h in (4, 12, 6)]
    body = """t = Transpose<perm=[0,3,1,2]>(x)  g = Gather<axis=1>(t, bgr)  p = Pad(g, pads, grey)
        f = Cast<to=1>(p)  y0 = Conv(f, w)  y1 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)
        y2 = Resize(g, "", twice)  c = Clip(x, grey)  y3 = ReduceMin<axes=[1]>(c)  y4 = ArgMax(t)
        s = Shape(g)  k = ConstantOfShape<value=uint8[1] {200}>(s)  y5 = Add(k, g)"""
    constants = {
        "bgr": [2, 1, 0],
        "pads": [0, 0, 1, 1] * 2,
        "grey": np.uint8(114),
        "w": noise(8, 3, 3, 3),
    }
    constants["twice"] = np.float32([1, 1, 2, 2])
    yield "picture", Case(17, "uint8[1,H,8,3] x", body, pictures, constants)
    body = "t = Transpose<perm=[0,3,1,2]>(x)  f = Cast<to=1>(t)  y = Conv(f, w)"
    yield "picture_fp16", Case(9, "uint8[1,H,8,3] x", body, pictures, constants, "fp16")
    body = """b = Greater(x, zero)  m = Cast<to=2>(b)  n = Mul(m, m)  k = Cast<to=9>(n)  y0 = Where(k, x, zero)
        a = Abs(x)  h = Mul(a, many)  u = Cast<to=2>(h)  y1 = Cast<to=1>(u)  y2 = ReduceMax(b, one)  y3 = ReduceMin(b, one)"""
    constants = {"zero": 0.0, "many": 64.0, "one": [1]}
    yield "masks", Case(20, "float[N,3] x", body, floats(None, 3), constants)
    body = """u = Cast<to=2>(x)  h, steps = Loop<body = b (int64 i, bool go, uint8[N,4] s) => (bool on, uint8[N,4] t, uint8[N,4] o) {
            on = Identity(go)  t = Add(s, u)  o = Mul(s, s) }>(three, true, u)
        r = If<then_branch = a () => (uint8[N,4] p) { p = Add(h, h) }, else_branch = c () => (uint8[N,4] q) { q = Sub(u, h) }>(flag)
        y0 = Cast<to=6>(r)  y1 = Cast<to=1>(steps)"""
    feeds = [{"x": integers("int32", n, 4), "flag": np.array(n > 2)} for n in (2, 5, 3)]
    yield (
        "bytes_in_control_flow",
        Case(17, "int32[N,4] x, bool flag", body, feeds, {"three": 3, "true": True}),
    )
    feeds = [{"x": integers("int16", n, 4).astype(np.int64) << 12} for n in (2, 5, 3)]
    constants = {"w": integers("int16", 2, 4, 3).astype(np.int64), "v": [3, -1, 7, 2]}
    yield (
        "integer_products",
        Case(
            17,
            "int64[N,4] x",
            each("MatMul(x, w)", "MatMul(x, v)", "Cast<to=6>(x)", "Relu(y2)"),
            feeds,
            constants,
        ),
    )


def _transforms():
    ways = [f"DFT<inverse={back}, onesided={side}>" for back in (0, 1) for side in (0, 1)]
    for name, length, sizes in (
        ("short", 20, (2, 5, 3)),
        ("long", 1200, (1, 3, 2)),
        ("varying", None, (6, 19, 12)),
    ):
        calls = [f"{way}(x{more})" for way in ways[::2] for more in ("", ", fewer", ", more")]
        calls += [f"{ways[3]}(x)", f"{ways[3]}(x, odd)"]
        body = "s = Shape(x)  m = Gather(s, unit)  n = Add(m, m)  odd = Sub(n, unit)  "
        body += "r = Slice(x, zero, one, last)  " + each(
            *calls, f"{ways[1]}(r)", f"{ways[0]}(r, more)", 'DFT(x, "", first)'
        )
        constants = {
            "zero": [0],
            "one": [1],
            "last": [-1],
            "first": 0,
            "unit": 1,
            "fewer": 5,
            "more": (length or 20) + 10,
        }
        inputs = f"float[N,{length or 'T'},2] x"
        yield f"dft_{name}", Case(20, inputs, body, floats(None, length, 2, sizes=sizes), constants)
    body = "f = DFT<axis=1, onesided=1>(x)  y = ReduceSumSquare<axes=[-1], keepdims=0>(f)"
    for precision in ("fp32", "fp16", "bf16"):
        yield (
            f"spectrogram_{precision}",
            Case(17, "float[N,64,1] x", body, floats(None, 64, 1), {}, precision),
        )
    body = """w = HannWindow(size)  r = Slice(x, zero, one, last)  y0 = STFT(r, step, w)
        y2 = STFT(r, step, "", size)  v = Slice(z, zero, sizes)  y3 = STFT(r, step, v)
        mel = MelWeightMatrix(step, size, rate, low, high)  t = Transpose<perm=[0,1,3,2]>(y0)  y4 = MatMul(t, mel)"""
    constants = {
        "zero": [0],
        "one": [1],
        "last": [-1],
        "size": 16,
        "sizes": [16],
        "step": 5,
        "rate": 8000,
        "low": 0.0,
        "high": 4000.0,
    }
    feeds = [feed | {"z": noise(20)} for feed in floats(2, None, 2, sizes=(16, 90, 43))]
    complex_stft = 'y = STFT<onesided=0>(x, step, "", size)'
    yield (
        "complex_stft",
        Case(NEWEST, "float[2,T,2] x, float[20] z", complex_stft, feeds, constants),
    )
    yield "stft", Case(17, "float[2,T,2] x, float[20] z", body, feeds, constants)


def _recurrences():
    feeds = [{"x": noise(t, 3, 8), "lengths": np.int32([t, 2, 1])} for t in (3, 9, 5)]
    inputs = "float[T,3,8] x, int32[3] lengths"
    for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        shapes = {"w": (16 * gates, 8), "r": (16 * gates, 16), "b": (32 * gates,), "h": (3, 16)}
        weights = {name: noise(2, *shape, scale=0.3) for name, shape in shapes.items()}
        start = (
            f'y0, y1{", y2" * (kind == "LSTM")} = {kind}<hidden_size=16, direction="bidirectional"'
        )
        for precision in ("fp16", "bf16"):
            body = f"{start}>(x, w, r, b, lengths, h)"
            yield f"{kind.lower()}_{precision}", Case(17, inputs, body, feeds, weights, precision)
        body = f'y = {kind}<hidden_size=16>(x, w, r, "", lengths)'
        forward = {name: array[:1] for name, array in weights.items()}
        yield f"{kind.lower()}_forward_fp16", Case(17, inputs, body, feeds, forward, "fp16")
    names = '["Sigmoid","Tanh","Tanh","HardSigmoid","LeakyRelu","Tanh"], activation_alpha=[0.3,0.1], activation_beta=[0.4]'
    for name, more in (("activations", f"activations={names}"), ("coupled", "input_forget=1")):
        yield (
            f"lstm_{name}",
            Case(17, inputs, f"{start}, {more}>(x, w, r, b, lengths)", feeds, weights),
        )


def _sequences():
    constants = {
        "one": 1,
        "back": -1,
        "two": 2,
        "parts": [1, 3, 2],
        "three": 3,
        "true": True,
        "w": noise(6, 6),
    }
    feeds = [
        feed | {"at": np.array(at)} for feed, at in zip(floats(None, 6), (-2, 1, 0), strict=True)
    ]
    bodies = {
        "listed": """s = SplitToSequence<axis=1>(x, parts)  a = SequenceAt(s, back)  e = SequenceErase(s, one)  n = Neg(a)
            i = SequenceInsert(e, n, back)  y0 = ConcatFromSequence<axis=1>(i)  y1 = SequenceLength(i)
            u = SplitToSequence<axis=1, keepdims=0>(x, one)  y2 = SequenceAt(u, at)  y3 = ConcatFromSequence<axis=0, new_axis=1>(u)
            m = SequenceMap<body = b (float[] p, float[] q) => (float[] r) { r = Mul(p, q) }>(u, y2)  y4 = SequenceAt(m, two)
            o = Optional(x)  y5 = OptionalGetElement(o)  y6 = OptionalHasElement(o)""",
        "of_varying_length": """s = SplitToSequence<keepdims=0>(x)  y0 = SequenceAt(s, at)  y1 = SequenceLength(s)
            y2 = ConcatFromSequence<axis=1, new_axis=1>(s)  t = SplitToSequence(x, two)  y3 = SequenceAt(t, back)""",
        "stacked_by_a_loop": """e = SequenceEmpty()  u = SplitToSequence<keepdims=0>(x)  n = SequenceLength(u)  first = Gather(x, back)
            s, y0 = Loop<body = b (int64 i, bool go, seq(float[]) list, float[6] v) => (bool on, seq(float[]) longer, float[6] next) {
                on = Identity(go)  p = SequenceAt(u, i)  m = MatMul(v, w)  a = Add(m, p)  next = Tanh(a)  longer = SequenceInsert(list, next)
            }>(n, true, e, first)  y1 = ConcatFromSequence<axis=1, new_axis=1>(s)""",
        "filled_by_a_loop": """e = SequenceEmpty()  u = SplitToSequence<axis=1>(x, two)
            s, h = Loop<body = b (int64 i, bool go, seq(float[]) list, float[N,6] v) => (bool on, seq(float[]) longer, float[N,6] next) {
                on = Identity(go)  next = MatMul(v, w)  p = SequenceAt(u, i)  c = Concat<axis=1>(p, next)  longer = SequenceInsert(list, c)
            }>(three, true, e, x)  y = ConcatFromSequence<axis=0, new_axis=1>(s)""",
    }
    for name, body in bodies.items():
        yield f"sequence_{name}", Case(18, "float[N,6] x, int64 at", body, feeds, constants)


def _operators():
    image, images = "float[1,4,H,W] x", floats(1, 4, None, None, sizes=(7, 12, 8))
    windows = ["dilations=[2,1], strides=[2,3], ceil_mode=1, pads=[1,0,1,1]", "dilations=[2,2]"]
    kinds = ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<p=3, ")
    body = each(
        *(f"{kind}kernel_shape=[3,2], {window}>(x)" for kind in kinds for window in windows)
    )
    body += """  r = Round(x)  ya, yb = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
        yc, yd = MaxPool<kernel_shape=[2,3], storage_order=1>(r)  ye, unused = MaxPool<kernel_shape=[2,2]>(x)"""
    yield "pooling", Case(19, image, body, images)
    body = """s = Shape(x)  d = Gather(s, last)  a = ArgMax<axis=3, keepdims=0>(x)  y0 = OneHot<axis=1>(a, d, values)  y1 = Hardmax<axis=2>(x)
        f = Flatten<axis=3>(x)  y2 = EyeLike<k=1>(f)  v = ReduceMean<keepdims=0>(f, one)  y3 = Softmax(v)
        y5 = Einsum<equation="bCij,bCkj">(x, x)  y6 = Squeeze(x)  r = ReduceMean<keepdims=0>(f, zero)  y7 = MatMul(r, x)
        y8 = CenterCropPad<axes=[2,3]>(x, size)  y9 = Resize<axes=[3,2]>(x, "", scales)"""
    constants = {
        "last": -1,
        "values": np.float32([-0.75, 2]),
        "one": [1],
        "zero": [0],
        "size": [9, 6],
        "scales": np.float32([2, 3]),
    }
    yield "floored_mod", Case(NEWEST, image, "y = Mod(x, step)", images, {"step": -0.75})
    yield "dynamic_sizes", Case(18, image, body, images, constants)
    feeds = [
        feed | {"axis": np.array(k), "axes": np.array([-1])}
        for feed, k in zip(floats(None, 3, 3), (0, -1, 1), strict=True)
    ]
    body = each(
        "CumSum(x, axis)",
        "CumProd<exclusive=1>(x, axis)",
        "CumProd<reverse=1>(x, zero)",
        "ReduceMax(x, axes)",
        "Unsqueeze(x, axes)",
    )
    yield (
        "axes_as_inputs",
        Case(26, "float[N,3,3] x, int64 axis, int64[1] axes", body, feeds, {"zero": 0}),
    )
    feeds = [feed | {"axes": np.int32([-1])} for feed in floats(None, 3)]
    body = 'y = Pad(x, pads, "", axes)'
    yield "int32_axes", Case(18, "float[N,3] x, int32[1] axes", body, feeds, {"pads": [1, 2]})
    feeds = [feed | {"target": np.array([0, -1, 2])} for feed in floats(None, 3, 4)]
    yield "wildcards", Case(11, "float[N,3,4] x, int64[3] target", "y = Reshape(x, target)", feeds)
    feeds = [feed | {"labels": np.arange(len(feed["x"])) % 4} for feed in floats(None, 4)]
    body = """y0, y1 = SoftmaxCrossEntropyLoss<ignore_index=1>(x, labels, w)  y2 = NegativeLogLikelihoodLoss<reduction="none">(x, labels)
        y3, y4, y5 = LayerNormalization(x, w)  y6, y7, y8 = BatchNormalization<training_mode=1>(x, w, w, w, w)"""
    yield (
        "training",
        Case(17, "float[N,4] x, int64[N] labels", body, feeds, {"w": np.abs(noise(4))}),
    )
    body = "g = AffineGrid(theta, size)  y0 = GridSample(x, g)  y1 = AffineGrid<align_corners=1>(solid, sizes)"
    feeds = [
        {"x": noise(2, 1, n, n), "theta": noise(2, 2, 3, seed=n), "solid": noise(1, 3, 4)}
        for n in (4, 9, 6)
    ]
    yield (
        "affine_grid",
        Case(
            20,
            "float[2,1,H,W] x, float[2,2,3] theta, float[1,3,4] solid",
            body,
            feeds,
            {"size": [2, 1, 5, 6], "sizes": [1, 1, 2, 3, 4]},
        ),
    )
    feeds = [
        {"x": noise(2, 2, s, 8), "past": noise(2, 2, p, 8, seed=1), "at": np.array([0, 1])}
        for s, p in ((1, 4), (3, 9), (2, 6))
    ]
    inputs = "float[2,2,S,8] x, float[2,2,P,8] past, int64[2] at"
    body = """y0, y1, y2 = Attention<is_causal=1>(x, x, x, "", past, past)  y3 = Attention<softcap=2.0>(x, past, past)
        y4 = TensorScatter(past, x, at)"""
    for precision in ("fp32", "fp16"):
        yield f"attention_{precision}", Case(24, inputs, body, feeds, {}, precision)
    constants = {"s": noise(2), "b": noise(2, seed=1)}
    for precision in ("fp32", "fp16", "bf16"):
        body = "y = GroupNormalization<num_groups=2>(x, s, b)"
        yield f"group_norm_{precision}", Case(18, image, body, images, constants, precision)
    body = each(
        "ImageScaler<scale=2.0, bias=[1.0,2.0,3.0,4.0]>(x)",
        "Affine<alpha=2.0, beta=1.0>(x)",
        "Crop<border=[1,2,0,1]>(x)",
        "Crop<border=[1,2,0,0], scale=[3,2]>(x)",
        "ThresholdedRelu<alpha=0.5>(x)",
        "ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "Scale<scale=3.0>(x)",
        "ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "Upsample<scales=[1.0,1.0,2.0,2.0]>(x)",
    )
    for precision in ("fp32", "bf16"):
        yield f"opset_7_{precision}", Case(7, image, body, images, {}, precision)
    yield (
        "opset_10",
        Case(
            10,
            image,
            each("Resize(x, scales)", 'Resize<mode="linear">(x, scales)', "Hardmax<axis=2>(x)"),
            images,
            {"scales": np.float32([1, 1, 0.625, 2])},
        ),
    )
    spaces = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    calls = [
        f'Resize<mode="{mode}", coordinate_transformation_mode="{space}">(x, "", {scales})'
        for mode, scales in (("nearest", "half"), ("linear", "mixed"), ("linear", '"", size'))
        for space in spaces
    ]
    constants = {"half": np.float32([1, 1, 0.5, 0.25]), "mixed": np.float32([1, 1, 1.7, 0.6])}
    yield "pyramid", Case(17, image, each(*calls), images, constants | {"size": [1, 4, 9, 1]})


CASES = dict([*_types(), *_transforms(), *_recurrences(), *_sequences(), *_operators()])
