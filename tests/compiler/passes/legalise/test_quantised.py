import ml_dtypes
import numpy as np
import pytest

from tests.compiler.passes.legalise.ort_models import Case, feeds, levels, weights
from tests.models import heavy_types, noise
from trtbuild.compiler.precision.named import BY_THE_CHECK

U8, I8 = np.uint8, np.int8
X = (32,)
ENDS = {"s": 0.03, "z": U8(90), "t": 0.06, "u": U8(140)}
"""The scale and zero point of an input, and of a result."""
COLUMNS = {"w": levels(I8, 32, 16, low=-63, high=63), "ws": np.abs(noise(16, scale=0.003)) + np.float32(1e-3), "wz": np.zeros(16, I8), "b": noise(16)}  # fmt: skip
FILTERS = COLUMNS | {"w": levels(I8, 16, 16, 3, 3, low=-63, high=63), "b": levels(np.int32, 16, low=-9000, high=9000)}  # fmt: skip
ONE_LEVEL = 1e-2
"""Room for a few results that take the level beside ONNX Runtime's."""


def pictures(b, s):
    return noise(b, 16, s + 2, 6)


def on_bytes(body, x=pictures, constants=None, tolerance=ONE_LEVEL):
    """The body makes `r` of `q`."""
    text = f"q = QuantizeLinear(x, s, z)  {body}  y = DequantizeLinear(r, t, u)"
    return Case(text, feeds(x=x), ENDS | (constants or {}), tolerance=tolerance)


def round_trip(zero, scale=0.03, settings="", domain="", x=X, opset=21):
    body = f"q = {domain}QuantizeLinear{settings}(x, s, z)  y = {domain}DequantizeLinear{settings}(q, s, z)"
    return Case(body, feeds(x=x), {"s": scale, "z": zero}, opset=opset, tolerance=0)


def qdq_conv(zero):
    body = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  f = DequantizeLinear<axis=0>(w, ws, wz)
        c = DequantizeLinear(b, bs)  y = Conv(d, f, c)"""
    return Case(body, feeds(x=pictures), FILTERS | {"s": 0.03, "z": zero, "bs": 3e-4})


def n_bits(bits, zeros=None, settings="", tolerance=2e-6):
    constants = {"w": levels(U8, 8, 3, 2 * bits), "s": noise(24, scale=0.1), "b": noise(8)}
    body = f"y = ms.MatMulNBits<K=40, N=8, bits={bits}, block_size=16{settings}>(x, w, s, {'' if zeros is None else 'z'}, , b)"
    return Case(body, feeds(x=(40,)), constants | ({} if zeros is None else {"z": zeros}), tolerance=tolerance)  # fmt: skip


def ids(b, s):
    return levels(np.int32, b, s, low=0, high=19)


def table(data, zeros):
    constants = {"w": data, "s": noise(20, 2)} | ({} if zeros is None else {"z": zeros})
    body = f"y = ms.GatherBlockQuantized<block_size=16>(w, i, s{'' if zeros is None else ', z'})"
    return Case(body, feeds(i=ids), constants, opset=21)


BLOCKS = np.abs(noise(32, 3, scale=0.2)) + np.float32(0.05)
CASES = {
    "uint8": round_trip(U8(90), opset=10),
    "int8": round_trip(I8(-20), 0.01),
    "uint16": round_trip(np.uint16(40000), 1e-4),
    "int16, ONNX Runtime's": round_trip(np.int16(-7), 1e-4, domain="ms.", opset=17),
    "uint4": round_trip(ml_dtypes.uint4(5), 0.3),
    "E4M3": round_trip(ml_dtypes.float8_e4m3fn(0), 0.005),
    "E5M2": round_trip(ml_dtypes.float8_e5m2(0), 900.0),
    "ties": round_trip(U8(3), 0.5, x=lambda b, s: np.round(noise(b, s, 32) * 8) / 4),
    "an axis": round_trip(levels(U8, 16), COLUMNS["ws"] * 9, "<axis=1>", x=pictures),
    "blocks": round_trip(levels(I8, 32, 3, low=-9, high=9), BLOCKS, "<axis=-1, block_size=4>", x=lambda b, s: noise(32, 10, seed=s)),
    "4-bit weights": Case(
        "f = DequantizeLinear<axis=1, block_size=4>(w, s, z)  y = MatMul(x, f)", feeds(x=X),
        {"w": levels(U8, 32, 10, high=15).astype(ml_dtypes.uint4), "s": BLOCKS, "z": levels(U8, 32, 3, high=15).astype(ml_dtypes.uint4)}, opset=21,
    ),
    "float weights": Case(
        "q = QuantizeLinear(w, s, z)  f = DequantizeLinear(q, s, z)  y = MatMul(x, f)", feeds(x=X), ENDS | weights(w=(32, 8))
    ),
    "scales as inputs": Case(
        "y = QuantizeLinear(x, s, z)  d = DequantizeLinear(i, s, z)",
        feeds(x=X, s=lambda b, s: np.float32(0.01 * s), z=lambda b, s: U8([s]), i=lambda b, s: levels(U8, b, s)), outputs="uint8 y, float d", tolerance=0,
    ),
    "int32 bias": qdq_conv(I8(0)),
    "zero point": qdq_conv(U8(90)),
    "QLinearConv": on_bytes("r = QLinearConv<pads=[1,1,1,1], strides=[2,1]>(q, s, z, w, ws, wz, t, u, b)", constants=FILTERS, tolerance=0),
    "QLinearConv, NHWC": on_bytes(
        "c = ms.QLinearConv<channels_last=1>(q, s, z, w, ws, wz, t, u, b)  r = ms.NhwcMaxPool<kernel_shape=[1,2]>(c)", (6, 16), FILTERS, 0
    ),
    "QLinearMatMul": on_bytes("r = QLinearMatMul(q, s, z, w, ws, wz, t, u)", X, COLUMNS, 0),
    "QLinearMatMul of variables": on_bytes("k = Transpose<perm=[0,2,1]>(q)  r = QLinearMatMul(q, s, z, k, s, z, t, u)", X, tolerance=0),
    "QGemm": on_bytes(
        "r = ms.QGemm<transB=1, alpha=0.5>(q, s, z, w, ws, wz, b, t, u)", lambda b, s: noise(s, 32), FILTERS | {"w": COLUMNS["w"].T}, 0
    ),
    "QGemm to floats": Case("q = QuantizeLinear(x, s, z)  y = ms.QGemm<transA=1>(q, s, z, w, ws, wz)", feeds(x=lambda b, s: noise(32, s)), ENDS | COLUMNS),
    "elementwise": on_bytes(
        """a = ms.QLinearSigmoid(q, s, z, s, z)  m = ms.QLinearMul(q, s, z, a, s, z, t, u)
        l = ms.QLinearLeakyRelu<alpha=0.3>(m, t, u, s, z)  r = ms.QLinearAdd(l, s, z, w, o, u, t, u)""", constants={"w": levels(U8, 6), "o": 0.0123},
    ),
    "pools": on_bytes(
        """a = ms.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(q, s, z, o, z)
        r = ms.QLinearGlobalAveragePool<channels_last=1>(a, o, z, p, u)""", constants={"o": 0.0123, "p": 0.00321},
    ),
    "Softmax": on_bytes("r = ms.QLinearSoftmax<axis=2, opset=13>(q, s, z, o, n)", constants={"o": 1 / 256, "n": U8(0)}),
    "old Softmax": on_bytes("r = ms.QLinearSoftmax<axis=2, opset=11>(q, s, z, o, n)", constants={"o": 1 / 256, "n": U8(0)}),
    "joins": on_bytes(
        "p = Less(x, t)  e = ms.QLinearWhere(p, q, s, z, q, t, u, o, u)  r = ms.QLinearConcat<axis=1>(t, u, q, o, z, e, t, u)", constants={"o": 0.0456}
    ),
    "moves": on_bytes(
        """p = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(q)  e = Resize(p, , twice)  a, b = Split<axis=1>(e)  c = Concat<axis=2>(b, a)
        d = Pad(c, pads, z)  f = Flatten(d)  r = Transpose(f)""", constants={"twice": np.float32([1, 1, 2, 2]), "pads": [0, 0, 1, 0] * 2}, tolerance=0,
    ),
    "a table of bytes": Case("g = Gather(w, i)  y = DequantizeLinear(g, s, z)", feeds(i=ids), ENDS | {"w": levels(U8, 20, 8)}, opset=11),
    "dynamic": Case(
        "q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z, wz)  f = Cast<to=1>(i)  y = Mul(f, s)", feeds(x=X), COLUMNS, opset=11, tolerance=0
    ),
    "dynamic, of zeros": Case(
        "y, s, z = DynamicQuantizeLinear(x)", feeds(x=lambda b, s: np.abs(noise(b, s)) * (b - 2)), outputs="uint8 y, float s, uint8 z", tolerance=0
    ),
    "dynamic Conv": Case(
        "q, s, z = DynamicQuantizeLinear(x)  i = ConvInteger<pads=[1,1,1,1]>(q, w, z, u)  f = Cast<to=1>(i)  y = Mul(f, s)",
        feeds(x=pictures), {"w": levels(U8, 8, 16, 3, 3), "u": U8(131)}, tolerance=0,
    ),
    "integers out": Case("y = MatMulInteger(x, w)", feeds(x=lambda b, s: levels(U8, b, s, 32)), COLUMNS, "int32 y", tolerance=0),
    "dynamic, fused": Case(
        "q, s, z = DynamicQuantizeLinear(x)  y = ms.MatMulIntegerToFloat(q, w, s, ws, z, wz, b)  v = ms.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        feeds(x=X), COLUMNS, "float y, float v",
    ),
    "attention": Case(
        "q, s, z = DynamicQuantizeLinear(x)  y = ms.QAttention<num_heads=2, unidirectional=1>(q, w, b, s, ws, m, z, wz)",
        feeds(x=X, m=lambda b, s: np.int32([s - 1] * b)), {"w": levels(I8, 32, 96, low=-63, high=63), "b": noise(96), "ws": 0.004, "wz": I8(0)},
    ),
    "embeddings": Case(
        "y, n = ms.QEmbedLayerNormalization(i, , w, p, , g, b, , s, t, , s, t, z, u, , z, u)", feeds(i=ids),
        ENDS | {"w": levels(U8, 20, 8), "p": levels(U8, 12, 8, seed=1), "g": levels(U8, 8, seed=2), "b": levels(U8, 8, seed=3)},
    ),
    "LSTM": Case(
        'y = ms.DynamicQuantizeLSTM<hidden_size=8, direction="bidirectional">(x, w, r, b, , , , , ws, wz, rs, rz)', feeds(x=(16,)),
        {"w": levels(I8, 2, 16, 32, low=-63, high=63), "r": levels(I8, 2, 8, 32, low=-63, high=63), "b": noise(2, 64), "ws": np.abs(noise(2, 32, scale=0.01)),
         "wz": np.zeros((2, 32), I8), "rs": np.float32([0.004, 0.006]), "rz": I8([0, 0])}, tolerance=5e-3,
    ),
    "4 bits": n_bits(4),
    "4 bits, zero points": n_bits(4, levels(U8, 16)),
    "4 bits, float zero points": n_bits(4, noise(24) + 8),
    "8 bits": n_bits(8, levels(U8, 24)),
    "4 bits on bytes": n_bits(4, settings=", accuracy_level=4", tolerance=1e-2),
    "bitsandbytes": Case(
        """a = ms.MatMulBnb4<K=32, N=32, block_size=64, quant_type=0>(x, w, s)
        y = ms.MatMulBnb4<K=32, N=32, block_size=64, quant_type=1>(a, w, s)""", feeds(x=X), {"w": levels(U8, 512), "s": noise(16)},
    ),
    "in a branch": Case(
        """q, s, z = DynamicQuantizeLinear(x)  t = Transpose<perm=[1,0,2]>(q)  y = If(c) <
        then_branch = a () => (float[] a) { i = MatMulInteger(t, w, z)  f = Cast<to=1>(i)  a = Mul(f, s) },
        else_branch = b () => (float[] b) { d = DequantizeLinear(t, s, z)  b = ms.DynamicQuantizeMatMul(d, w, ws) }>""",
        feeds(x=X, c=lambda b, s: b == 2), COLUMNS,
    ),
    "packed table": table(levels(U8, 20, 16), levels(U8, 20, 1)),
    "4-bit table": table(levels(I8, 20, 32, low=-8, high=7).astype(ml_dtypes.int4), None),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_the_answers(name):
    unit = CASES[name].check_rewrite()
    assert CASES[name].tolerance < 1e-5 or unit.report.inexact or name == "joins"


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 3e-3), ("fp16", 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_a_stock_plan_gives_the_answers(name, precision, tolerance):
    if name == "in a branch":  # It is not run, as it can also spoil the CUDA context.
        pytest.xfail("TensorRT-RTX 1.6 has no kernel on sm_90 for a scaled product inside an If")
    CASES[name].check_engine(precision, tolerance)


@pytest.mark.parametrize("name", ["moves", "a table of bytes", "dynamic", "elementwise"])
def test_no_integers_are_left_between_the_nodes(name):
    graph = CASES[name].legalised().model.graph
    assert not [v.name for node in graph for v in node.outputs if v.dtype.is_integer()]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["int32 bias", "zero point", "dynamic Conv", "QGemm"])
def test_each_form_builds_as_a_stock_plan(name, precision):
    manifest = CASES[name].build(precision=precision)
    assert manifest.checked.samples == 2 and manifest.checked.cpu_error < ONE_LEVEL
    assert not manifest.fp32_share and BY_THE_CHECK not in manifest.kept_in_fp32


@pytest.mark.parametrize(("zero", "left"), [(I8(0), 3), (I8(1), 0), (U8(0), 0)])
def test_only_what_tensorrt_takes_stays_quantised(zero, left):
    graph = qdq_conv(zero).legalised(backend=("tensorrt", "10.16")).model.graph
    assert sum("uantizeLinear" in node.op_type for node in graph) == left


def test_the_largest_sums_fit_fp16():
    extreme = feeds(x=lambda b, s: np.ones((b, s, 4096), np.float32))
    case = Case(CASES["dynamic"].body, extreme, {"w": np.full((4096, 8), -128, I8), "wz": I8(0)})
    assert case.build(precision="fp16", save_onnx="saved.onnx").checked.cpu_error < 1e-3
    assert heavy_types("saved.onnx") == {"float16"}
    notes = " ".join(case.legalised(precision="fp16").report.inexact)
    assert "above 2^24" in notes and "rounded to fp16" in notes


def test_the_tolerance_follows_how_far_rounding_noise_moves_the_model():
    layer = "q{0} = QuantizeLinear(h{0}, s, z)  d{0} = DequantizeLinear(q{0}, s, z)  h{1} = MatMul(d{0}, w)"
    deep = " ".join(layer.format(n, n + 1) for n in range(8))
    constants = {"s": 0.6, "z": U8(128), "w": np.linalg.qr(noise(256, 256))[0]}
    case = Case(deep, feeds(h0=(256,)), constants, "float h8")
    checked = case.build().checked
    assert checked.cpu_error < 1e-6 and 0.05 < checked.spread < 0.5
    assert checked.tolerance == min(round(2 * checked.spread, 2), 0.5)
    told = case.build(tolerance=0.01).checked
    assert (told.tolerance, told.spread) == (0.01, None)
