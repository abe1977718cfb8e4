"""Graphs of elementwise nodes and changes of layout: typical ones, and random ones."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from tests import models
from tests.compiler.units import named, unit_of
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Range

SIZES = {"B": (2, 3), "S": (19, 8), "P": (0, 5), "One": (1, 19)}
"""Of each named dim, in two feeds."""

CASES = {
    "patches": (
        """(float[B,3,32,48] x) => (float16[N,768] y) { h = Cast<to=10>(x)  r = Reshape(h, cut)
        t = Transpose<perm=[0,2,4,1,3,5]>(r)  y = Reshape(t, rows) }""",
        {"cut": [0, 3, 2, 16, 3, 16], "rows": [-1, 768]},
    ),
    "class token": (
        """(float16[B,2,3,40] x) => (float16[B,7,40] y) { t = Transpose<perm=[0,3,1,2]>(x)
        r = Reshape(t, flat)  p = Transpose<perm=[0,2,1]>(r)  b = Shape<end=1>(r)
        s = Concat<axis=0>(b, ones)  e = Expand(token, s)  c = Concat<axis=1>(e, p)
        y = Add(c, places) }""",
        {"flat": [0, 40, -1], "ones": [1, 1], "token": np.float16(models.noise(1, 1, 40)),
         "places": np.float16(models.noise(1, 7, 40))},
    ),
    "mask and angles": (
        """(int64[B,S] x) => (float[B,1,S] mask, float[S,16] cos, float[S,16] sin) {
        s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  rows = Range(zero, b, one)
        columns = Range(zero, n, one)  r = Unsqueeze(rows, late)  first = Mul(r, n)
        at = Add(first, columns)  real = Cast<to=9>(x)  f = Reshape(real, all)  g = Gather(f, at)
        mask = Where(g, open, shut)  p = Cast<to=1>(columns)  q = Unsqueeze(p, all)
        a = Mul(q, rates)  both = Concat<axis=-1>(a, a)  cos = Cos(both)  sin = Sin(both) }""",
        {"zero": 0, "one": 1, "late": [1, 2], "all": [-1], "open": 0.0, "shut": -np.inf,
         "rates": models.noise(8)},
    ),
    "shifted windows": (
        """(float16[B,8,8,24] x) => (float16[N,16,24] y) { a, b = Split<axis=1>(x, parts)
        c = Concat<axis=1>(b, a)  d, e = Split<axis=2>(c, parts)  f = Concat<axis=2>(e, d)
        r = Reshape(f, cut)  t = Transpose<perm=[0,1,3,2,4,5]>(r)  y = Reshape(t, windows) }""",
        {"parts": [2, 6], "cut": [-1, 2, 4, 2, 4, 24], "windows": [-1, 16, 24]},
    ),
    "channels last": (
        """(float[B,70,S,7] x, float[B,70,1,1] g) => (bfloat16[B,S,7,70] y) { s = HardSigmoid(g)
        m = Mul(x, s)  t = Transpose<perm=[0,2,3,1]>(m)  y = Cast<to=16>(t) }""",
        {},
    ),
    "cache": (
        """(float[B,P,4] past, float[B,S,4] x, float[One,1] w) => (float[B,T,4] y, float[B,4] z) {
        m = Mul(x, w)  y = Concat<axis=1>(past, m)  z = Gather<axis=1>(y, last) }""",
        {"last": -1},
    ),
    "pixels": (
        """(uint8[B,8,S,6] x) => (float[B,2,H,W] y, float[B,8,I,J] z) { f = Cast<to=1>(x)
        d = DepthToSpace<blocksize=2, mode="CRD">(f)  y = Pad<mode="reflect">(d, pads)
        e = DepthToSpace<blocksize=2>(f)  s = SpaceToDepth<blocksize=2>(e)
        r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(s, , twice)
        z = Trilu<upper=0>(r) }""",
        {"pads": [0, 0, 2, 1, 0, 0, 3, 2], "twice": np.float32([1, 1, 2, 2])},
    ),
    "pooling head": (
        """(float16[B,S,40] x, int64[B,S] real) => (float16[B,40] y, int64[B,S] places) {
        r = Abs(real)  u = Unsqueeze(r, last)  w = Cast<to=10>(u)  m = Mul(x, w)
        total = ReduceSum<keepdims=0>(m, one)  count = ReduceSum<keepdims=0>(w, one)
        mean = Div(total, count)  length = ReduceL2(mean, one)  y = Div(mean, length)
        sums = CumSum(r, axis)  places = Mul(sums, r) }""",
        {"last": [-1], "one": [1], "axis": 1},
    ),
    "classes": (
        """(float[B,S,7,48] x, float[B,1003] z) => (float[B,48,1,1] mean, float[B,S,7,48] p,
        float16[B,1003] logs, int64[B] best, int64[B,1,7,48] worst, float all, float[B,S,7,48] c) {
        t = Transpose<perm=[0,3,1,2]>(x)  mean = GlobalAveragePool(t)  p = Softmax<axis=1>(x)
        l = LogSoftmax(z)  logs = Cast<to=10>(l)  r = Round(z)  best = ArgMax<axis=1, keepdims=0>(r)
        f = Floor(x)  worst = ArgMin<axis=1, select_last_index=1>(f)  all = ReduceMax<keepdims=0>(x)
        c = CumSum<reverse=1, exclusive=1>(x, axis) }""",
        {"axis": -2},
    ),
    "tiny products": (
        """(float[B,S,24] x) => (float[B,S,2] y, float[B,3] z, float[B,S,8] outer, float[B,S,S] g) {
        t = Transpose<perm=[0,2,1]>(x)  n = BatchNormalization(t, v, v, v, v)  g = MatMul(x, n)
        y = MatMul(x, w)  first = Gather<axis=1>(x, zero)  z = Gemm<transB=1, alpha=0.5>(first, u, c)
        s = Slice(x, start, end, last)  outer = MatMul(s, rates) }""",
        {"v": np.abs(models.noise(24)) + 1, "w": models.noise(24, 2), "u": models.noise(3, 24),
         "c": models.noise(3), "zero": 0, "start": [0], "end": [1], "last": [2],
         "rates": models.noise(1, 8)},
    ),
    "integers": (
        """(int32[B,S] a, int32[B,S] b) => (int32[B,S] q, int32[B,S] m, int32[B,S] f, int8[B,S] c,
        int32[B,S] g, int32[B] n) { d = Add(b, b)  odd = Add(d, one)  q = Div(a, odd)
        m = Mod(a, odd)  f = Mod<fmod=1>(a, odd)  big = Mul(a, many)  c = Cast<to=3>(big)
        g = GatherElements<axis=1>(a, b)  s = Slice(b, start, end, end)  w = Cast<to=7>(s)
        n = GatherND<batch_dims=1>(a, w) }""",
        {"one": np.int32(1), "many": np.int32(101), "start": [0], "end": [1]},
    ),
}  # fmt: skip

UNARY = [
    "Neg",
    "Abs",
    "Sign",
    "Floor",
    "Ceil",
    "Round",
    "Sqrt",
    "Exp",
    "Log",
    "Sin",
    "Cos",
    "Tanh",
    "Erf",
    "Sigmoid",
    "Softplus",
    "Relu",
    "Elu",
    "Selu",
    "LeakyRelu",
    "Reciprocal",
    "HardSigmoid",
    "HardSwish",
    "Mish",
    "Softsign",
    "Gelu",
    "IsNaN",
    "IsInf",
]
BINARY = [
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Min",
    "Max",
    "Sum",
    "Mean",
    "PRelu",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
]
SPECIAL = np.float32([0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 0.01, 7, np.inf, -np.inf, np.nan])


def save_case(name):
    """Save it, and return its feeds."""
    text, weights = CASES[name]
    graph, random = (
        onnx.load(models.save(text, opset=20, **weights)).graph,
        np.random.default_rng(0),
    )

    def array(value, number):
        kind = value.type.tensor_type
        shape = [d.dim_value or SIZES[d.dim_param][number] for d in kind.shape.dim]
        shape = [8, 1] if name == "cache" and shape == [19, 1] else shape
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        is_whole = dtype.kind in "iu"
        return (random.integers(-7, 8, shape) if is_whole else random.normal(size=shape)).astype(
            dtype
        )

    return [{value.name: array(value, number) for value in graph.input} for number in (0, 1)]


def save_functions(dtype="float"):
    """Each elementwise operator, on each pair of some special numbers."""
    calls = [f"{name}(a)" for name in UNARY] + [f"{name}(a, b)" for name in BINARY]
    calls += ["Mod<fmod=1>(a, b)", 'Gelu<approximate="tanh">(a)']
    tests = ("Is", "Equal", "Less", "Greater")
    outputs = (f"{'bool' if c.startswith(tests) else dtype}[N] y{n}" for n, c in enumerate(calls))
    nodes = "\n".join(f"y{n} = {call}" for n, call in enumerate(calls))
    models.save(f"({dtype}[N] a, {dtype}[N] b) => ({', '.join(outputs)}) {{ {nodes} }}", opset=22)
    kind = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}[dtype]
    a, b = (x.ravel().astype(kind) for x in np.meshgrid(SPECIAL, SPECIAL))
    return [{"a": a, "b": b}, {"a": a[:8], "b": b[:8]}]


def save_random(seed):
    """Random changes of layout, with exact arithmetic between them, on two dynamic axes."""
    random = np.random.default_rng(seed)
    dtype = random.choice(["float", "float16", "int64", "int32"])
    static = [int(n) for n in random.choice([1, 2, 3, 4, 6, 8, 12, 16, 40], random.integers(1, 3))]
    order = random.permutation(len(static) + 2)
    shapes = [[[*sizes, *static][n] for n in order] for sizes in ((2, 24), (5, 9))]
    kind = np.dtype("float32" if dtype == "float" else dtype)
    feeds = [{"x": random.integers(-9, 9, shape).astype(kind)} for shape in shapes]
    nodes, weights, made = [], {}, {"x": [feed["x"].shape for feed in feeds]}

    def emit(call, *inputs):
        names = [x if isinstance(x, str) else f"w{len(nodes)}_{n}" for n, x in enumerate(inputs)]
        weights.update({n: x for n, x in zip(names, inputs, strict=True) if not isinstance(x, str)})
        nodes.append(f"t{len(nodes)} = {call}({', '.join(names)})")
        return f"t{len(nodes) - 1}"

    def grow(x):
        shapes = [[*shape] for shape in made[x]]
        rank, axis = len(shapes[0]), int(random.integers(len(shapes[0])))
        small, choice = min(shape[axis] for shape in shapes), random.integers(11)

        def resized(function):
            return [[*s[:axis], function(s[axis]), *s[axis + 1 :]] for s in shapes]

        if choice < 2:
            perm = random.permutation(rank).tolist()
            return emit(f"Transpose<perm={perm}>", x), [[s[n] for n in perm] for s in shapes]
        if choice == 2 and axis + 1 < rank:  # Join two axes, and perhaps part them otherwise.
            joined = np.gcd(*(s[axis] * s[axis + 1] for s in shapes))
            part = int(random.choice([n for n in range(1, joined + 1) if joined % n == 0]))
            size = emit("Concat<axis=0>", emit(f"Shape<end={axis}>", x), [-1, part],
                        emit(f"Shape<start={axis + 2}>", x))  # fmt: skip
            new = [[*s[:axis], s[axis] * s[axis + 1] // part, part, *s[axis + 2 :]] for s in shapes]
            return emit("Reshape", x, size), new
        if choice == 3 and small > 2:
            start, end, step = [(1, 999, 1), (0, -1, 2), (-2, 999, 1), (-1, -999, -1)][seed % 4]
            return emit("Slice", x, [start], [end], [axis], [step]), resized(
                lambda n: len(range(n)[start:end:step])
            )
        if choice == 4:
            return emit(f"Concat<axis={axis}>", emit("Neg", x), x), resized(lambda n: 2 * n)
        if choice == 5:
            mode = random.choice(["constant", "edge"])
            return emit(f'Pad<mode="{mode}">', x, [1, 2], "", [axis]), resized(lambda n: n + 3)
        if choice == 6:
            picks = random.integers(-small, small, 3)
            return emit(f"Gather<axis={axis}>", x, picks), resized(lambda n: 3)
        if choice == 7:
            repeats = [1 + (n == axis) for n in range(rank)]
            return emit("Tile", x, repeats), resized(lambda n: 2 * n)
        if choice == 8:
            return emit("Sub", x, emit("Slice", x, [0], [1], [axis])), shapes
        if choice == 9 and seed % 3:
            return emit(["ReduceSum", "ReduceMin"][seed % 2], x, [axis]), resized(lambda n: 1)
        return emit("Max", x, np.array(-2, kind)), shapes

    for _ in range(random.integers(2, 8)):
        name, shapes = grow([*made][-1])
        made[name] = shapes
    declared = ",".join(str(["B", "S", *static][n]) for n in order)
    results = {[*made][-1], random.choice([*made][1:])}
    outputs = ", ".join(f"{dtype}[{','.join('?' * len(order))}] {x}" for x in sorted(results))
    models.save(
        f"({dtype}[{declared}] x) => ({outputs}) {{ {' '.join(nodes)} }}", opset=20, **weights
    )
    return feeds


def fused(feeds, path="model.onnx", plugins="elementwise"):
    """The model as it was, and after the fusion."""
    before, after = load_model(path).ir, load_model(path).ir
    normalise(before), normalise(after)
    profile = {
        name: Range.exactly(array.shape).widened(Range.exactly(feeds[-1][name].shape))
        for name, array in feeds[0].items()
    }
    unit = unit_of(after, profile, plugins=plugins)
    return before, run_passes(unit, named("fuse-elementwise")).model


def chains(model: ir.Model):
    return [node for node in model.graph if node.op_type == "TrtbuildChain"]
