"""Our quantised kernels' references, in the place of Q/DQ nodes that ONNX Runtime runs."""

import ml_dtypes
import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.units import unit_of
from tests.models import noise, relative_error
from tests.quantised_models import mlp, pictures, residual, rows
from trtbuild.compiler.decisions import Decisions
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import PASSES, run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.errors import InputError
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.plugins.levels import as_floats, quantised
from trtbuild.plugins.quantised import QuantisedLinear
from trtbuild.shapes.ranges import Range

OLD_RTX = "tensorrt-rtx", "1.6.1"
random = np.random.default_rng(0)


def levels(*shape, dtype=np.int8):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def compiled(feed, plugins="quantised,conv,norm", decisions=None, **options):
    """Return the unit, and the error of its answer against the original's."""
    normalise(model := load_model("model.onnx").ir)
    wanted = Executor(model, literal=True).run(feed)["y"]
    profile = {name: Range.exactly(array.shape) for name, array in feed.items()}
    options = {"precision": "fp16", "plugins": plugins} | options
    unit = unit_of(model, profile, backend=OLD_RTX, lacks=False, **options)
    unit.decisions = decisions or Decisions()
    got = Executor(run_passes(unit, PASSES).model, literal=True).run(feed)["y"]
    return unit, relative_error(got, wanted)


def ours(unit):
    return [*filter(None, map(operator_of, unit.model.graph))]


def kinds(unit):
    return [type(operator).__name__ for operator in ours(unit)]


def pair(name, given, scale="s", zero="z"):
    return (
        f"{name}q = QuantizeLinear({given}, {scale}, {zero}) "
        f"{name} = DequantizeLinear({name}q, {scale}, {zero}) "
    )


def test_fp8_is_rounded_as_a_cast_rounds_it():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([x := x[np.isfinite(x)], np.nextafter(x, 0), np.nextafter(x, np.inf)])
    wanted = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(as_floats(quantised(x, "float8_e4m3fn")), wanted)


def test_long_integer_sums_are_exact():
    x, weights = np.full((1, 4096), 255, np.uint8), np.full((8, 4096), 127, np.int8)
    weights[:, 2048:], weights[:, 0] = -127, np.arange(127, 119, -1)
    (y,) = QuantisedLinear().reference(x, weights, np.ones(8, "f"), np.zeros(8, "f"))
    assert y.tolist() == [[-255 * n for n in range(8)]]


def test_a_width_that_tma_cannot_store_is_refused():
    with pytest.raises(InputError, match="multiples of 8"):
        QuantisedLinear().output_shapes([(3, 16), (12, 16), (12,), (12,)], [])


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(101), np.uint8(128)])
def test_a_quantised_mlp_keeps_its_levels_whatever_its_zero_point(zero):
    models.save(
        f"""(float[N,32] x) => (float[N,21] y) {{ {pair("a", "x")}
        w = DequantizeLinear<axis=1>(w8, ws)  h = MatMul(a, w)  i = Add(h, b)
        g = Sigmoid(i)  r = Mul(i, g)  {pair("c", "r")}
        v = DequantizeLinear(v8, vs, vz)  d = DequantizeLinear(b32, bs)  y = Gemm<transB=1>(c, v, d)
    }}""",
        s=0.03, z=zero, w8=levels(32, 48), ws=0.002 + noise(48) ** 2 / 2e3, b=noise(48),
        v8=levels(21, 48, dtype=np.uint8), vs=0.002, vz=np.uint8(128),
        b32=levels(21).astype(np.int32), bs=0.01,
    )  # fmt: skip
    unit, error = compiled({"x": noise(9, 32)})
    assert kinds(unit) == ["Quantise", "QuantisedLinear", "QuantisedLinear"] and error < 0.01
    assert (ours(unit)[1].activation, ours(unit)[1].keeps_floats) == ("silu", False)


def block(zero, weights="w = DequantizeLinear<axis=0>(w8, ws)"):
    """As quantisation-aware training exports it."""
    models.save(
        f"""(float[N,16,9,7] x) => (float[N,16,4,3] y) {{ {pair("a", "x")} {weights}
        c = Conv<pads=[1,1,1,1]>(a, w)  n = BatchNormalization(c, one, shift, shift, one)
        {pair("k", "x")} t = Add(n, k)  r = Relu(t)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  {pair("e", "p")}
        vq = QuantizeLinear(v, vs, vz)  u = DequantizeLinear(vq, vs, vz)  y = Conv(e, u)
    }}""",
        s=0.03, z=zero, w8=levels(16, 16, 3, 3), ws=np.linspace(5e-4, 1e-3, 16, dtype="f"),
        one=np.ones(16, "f"), shift=noise(16), v=noise(16, 16, 1, 1), vs=0.02, vz=np.int8(0),
    )  # fmt: skip
    return {"x": noise(2, 16, 9, 7)}


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(0)])
def test_a_residual_block_stays_in_levels_through_its_pool(zero):
    unit, error = compiled(block(zero))
    assert kinds(unit) == ["Quantise", "QuantisedConv", "QuantisedPool", "QuantisedConv"]
    first = ours(unit)[1]
    assert (first.residual, first.activation, first.keeps_floats) == ("before", "relu", False)
    assert error < 0.005


@pytest.mark.parametrize(
    ("zero", "weights", "why"),
    [
        (
            np.uint8(99),
            "w = DequantizeLinear<axis=0>(w8, ws)",
            "it pads an input with a zero point",
        ),
        (np.int8(0), "w = DequantizeLinear<axis=1>(w8, ws)", "not by channel of its result"),
    ],
)
def test_what_integers_would_get_wrong_is_computed_in_floats(zero, weights, why):
    unit, error = compiled(block(zero, weights))
    (left,) = (r.reason for r in unit.report.regions if r.family == "quantised" and not r.fused)
    assert why in left and kinds(unit).count("QuantisedConv") == 1 and error < 0.005
    assert not unit.has("QuantizeLinear", "DequantizeLinear")


@pytest.mark.full
def test_a_result_beyond_fp16_is_left():
    models.save(
        f"""(float[N,16] x) => (float[N,16] y) {{ {pair("a", "x")}
        w = DequantizeLinear(w8, ws)  y = MatMul(a, w) }}""",
        s=0.03, z=np.int8(0), w8=levels(16, 16), ws=300.0,
    )  # fmt: skip
    manifest = trtbuild.build(
        "model.onnx", "m.trtb", data=[noise(5, 16)], precision="fp16", plugins="quantised"
    )
    assert [r.reason for r in manifest.regions if r.family == "quantised"] == [
        "its result must stay in FP32"
    ]


def planned(data, precision, **options):
    options |= {"precision": precision, "plugins": "quantised,conv,norm", "no_check": True}
    done = trtbuild.build("model.onnx", "m.trtb", data=data, **options).quantisation
    return done, Decisions(quantised=done)


def test_smoothing_goes_into_the_epilogue_and_only_what_is_left_is_warned_of(caplog):
    mlp(loud=300)
    done, decisions = planned(rows(), "int8")
    assert done.layers[1].scaling.smoothing
    unit, error = compiled(rows(seed=99)[0], decisions=decisions, precision="int8")
    assert kinds(unit) == ["Quantise", *["QuantisedLinear"] * 3] and not unit.has("Mul")
    assert 0.005 < error < 0.1 and "NaN" not in caplog.text
    compiled(rows()[0], "linear", decisions, precision="int8")
    assert "was seen to give NaN" in caplog.text


@pytest.mark.full
def test_a_skip_connection_shares_its_levels_and_a_grouped_convolution_stays_in_fp16():
    residual()
    done, decisions = planned(pictures(), "int8")
    assert done.layers[1].scaling.scale == done.layers[2].scaling.scale
    unit, error = compiled(pictures(seed=50)[0], decisions=decisions, precision="int8")
    assert kinds(unit) == ["Quantise", "QuantisedConv", "QuantisedConv"] and error < 0.05
    assert not ours(unit)[1].keeps_floats
    residual(groups=16)
    assert "grouped" in planned(pictures(), "int8")[0].layers[1].left


def test_fp8_goes_from_a_norm_through_views_and_a_gated_pair():
    models.save(
        """(float[N,3,32] x) => (float[N,3,32] y) {
        n = LayerNormalization(x, one)  f = Reshape(n, flat)  a = MatMul(f, w)  b = MatMul(f, u)
        s = Sigmoid(a)  g = Mul(a, s)  m = Mul(g, b)  o = MatMul(m, v)  r = Reshape(o, deep)
        y = Add(r, n)
    }""",
        one=np.ones(32, "f"), flat=np.array([-1, 32]), deep=np.array([-1, 3, 32]),
        w=noise(32, 48, scale=0.2), u=noise(32, 48, seed=1, scale=0.2), v=noise(48, 32, scale=0.2),
    )  # fmt: skip
    feeds = [{"x": noise(4, 3, 32, seed=seed)} for seed in range(9)]
    unit, error = compiled(feeds[0], decisions=planned(feeds[1:], "fp8")[1], precision="fp8")
    norm, gated, last = ours(unit)
    assert norm.levels_to == gated.levels == "float8_e4m3fn" and gated.gated
    assert last == QuantisedLinear(residual="before") and 0.01 < error < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8", "came quantised"])
def test_a_bundle_gives_its_graphs_answers(precision):
    if precision == "came quantised":
        precision, data = "fp16", [block(np.uint8(0))]
    else:
        residual()
        data = pictures()
    options = {"precision": precision, "plugins": "all", "save_onnx": "q.onnx"}
    assert trtbuild.build("model.onnx", "m.trtb", data=data, **options).fusions["quantised"]
    with trtbuild.load("m.trtb") as bundle, trtbuild.load("q.onnx") as graph:
        assert relative_error(bundle.run(data[0])["y"], graph.run(data[0])["y"]) < 0.01
