from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import trtbuild
from tests import models
from tests.models import noise, relative_error
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.precision.downcast import downcast_model
from trtbuild.model.load import load_model
from trtbuild.model.save import save_model


def converted(path, feed, *, measured=True):
    """The FP16 graph's error, by ONNX's reference (which rounds as a GPU does), and what stayed."""
    model = load_model(path).ir
    normalise(model)
    magnitudes = trtbuild.collect(path, feed).statistics.magnitudes if measured else None
    kept = downcast_model(model, ir.DataType.FLOAT16, magnitudes)
    save_model(model, Path("narrow.onnx"))
    onnx.checker.check_model("narrow.onnx", full_check=True)
    actual = ReferenceEvaluator("narrow.onnx").run(None, feed)[0]
    expected = next(iter(trtbuild.load(path).run(feed).values()))
    assert actual.dtype == expected.dtype
    return relative_error(actual, expected), kept


def weight_types(path):
    return {w.data_type for w in onnx.load(path).graph.initializer if len(w.dims) > 1}


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "FLOAT16"), ("bf16", "BFLOAT16")])
def test_weights_narrow_and_the_interface_stays(precision, dtype):
    feeds = [noise(1, 3, 16, 16), noise(2, 3, 32, 24)]
    manifest = trtbuild.build(
        models.convnet(), "m.engine", data=feeds, precision=precision, save_onnx="m.onnx"
    )
    onnx.checker.check_model("m.onnx", full_check=True)
    assert weight_types("m.onnx") == {getattr(onnx.TensorProto, dtype)}
    interface = [(spec.name, spec.dtype) for spec in manifest.inputs + manifest.outputs]
    assert interface == [("x", "float32"), ("y", "float32")]
    result = trtbuild.verify("m.onnx", feeds, model="model.onnx")
    assert result.passed
    assert result.cases[0].outputs["y"].error > 1e-5  # The CPU really rounds.


@pytest.mark.parametrize("measured", [True, False])
def test_a_decomposed_layer_norm_with_large_deviations(measured):
    error, kept = converted(models.layer_norm(), {"x": noise(4, 64, scale=300)}, measured=measured)
    assert error < 2e-3
    assert len(kept["variance chain"]) == 7
    assert weight_types("narrow.onnx") == {onnx.TensorProto.FLOAT16}


def test_an_rms_norm_with_large_inputs():
    path = models.save(
        """(float[N,64] x) => (float[N,64] y) {
        s = Mul(x, x)  m = ReduceMean<axes=[-1]>(s)  e = Add(m, epsilon)  r = Sqrt(e)
        i = Div(one, r)  y = Mul(x, i)
    }""",
        epsilon=1e-6,
        one=1.0,
    )
    assert converted(path, {"x": noise(4, 64, scale=300)}, measured=False)[0] < 2e-3


@pytest.mark.parametrize("measured", [True, False])
def test_a_fully_masked_row(measured):
    assert converted(models.masked_softmax(), models.masked_feed(), measured=measured)[0] < 2e-3
    assert weight_types("narrow.onnx") == {onnx.TensorProto.FLOAT16}


def overflowing():
    return models.save(
        """(float[N,8] x) => (float[N,8] y) {
        [big] h = MatMul(x, w)  s = Div(h, c)  y = MatMul(s, w)
    }""",
        w=noise(8, 8, scale=100),
        c=1e4,
    )


def test_collected_magnitudes_keep_what_would_overflow():
    error, kept = converted(overflowing(), {"x": noise(4, 8, scale=1000)})
    assert error < 2e-3
    assert "big" in kept["collected magnitude outside FP16's range"]


def test_without_magnitudes_the_build_warns_and_verify_sees_the_overflow(cli):
    overflowing()
    models.samples([{"x": noise(4, 8, scale=1000)}])
    built = cli(
        "build model.onnx -o m.engine --opt-shapes x:4x8 --precision fp16 --save-onnx m.onnx"
    )
    assert "no magnitudes were collected" in built.stderr
    assert "NaN" in cli("verify m.onnx data --model model.onnx", status=1).stderr


def test_magnitudes_of_another_model_are_not_used(caplog):
    trtbuild.collect(models.dense(), noise(1, 32), "r.pbtxt")
    trtbuild.build(models.dense(seed=5), "m.engine", ranges="r.pbtxt", precision="fp16")
    assert "collected on another model" in caplog.text
    assert "no magnitudes" in caplog.text


def test_a_tiny_epsilon_survives():
    path = models.save(
        "(float[N] x) => (float[N] y) { r = Relu(x)  e = Add(r, epsilon)  y = Log(e) }",
        epsilon=1e-9,
    )
    assert converted(path, {"x": noise(9)}, measured=False)[0] < 2e-3


def test_sizes_computed_in_floats_stay_exact():
    path = models.save(
        """(float[N] x) => (float[M] y) {
        s = Shape(x)  f = Cast<to=1>(s)  h = Mul(f, third)  n = Cast<to=7>(h)
        r = Relu(x)  y = Slice(r, zero, n)
    }""",
        third=0.3337,
        zero=[0],
    )
    error, kept = converted(path, {"x": noise(15001)})
    assert error < 1e-3
    assert len(kept["index or coordinate arithmetic"]) == 3


def test_rotary_angles_stay_exact():
    path = models.save(
        """(float[N,4] x, int64[N,1] at) => (float[N,4] y) {
        f = Cast<to=1>(at)  angle = MatMul(f, rates)  c = Cos(angle)  y = Mul(x, c)
    }""",
        rates=np.float32([[1, 0.3, 0.1, 0.03]]),
    )
    assert converted(path, {"x": noise(9, 4), "at": np.arange(4001, 4010)[:, None]})[0] < 2e-3


def test_boxes_decoded_on_a_grid_stay_exact():
    path = models.save(
        """(float[N,8] x) => (float[N,64] y) {
        h = MatMul(x, w)  s = Sigmoid(h)  cell = Add(s, grid)  y = Mul(cell, stride)
    }""",
        w=noise(8, 64),
        grid=np.arange(64, dtype=np.float32) + 100,
        stride=8.0,
    )
    assert converted(path, {"x": noise(4, 8)})[0] < 2e-5


def test_subgraphs_keep_their_types():
    path = models.save(
        """(float[N,8] x, bool c) => (float[N,8] y) {
        h = MatMul(x, w)
        b = If(c) <then_branch = t() => (float[N,8] p) { p = MatMul(h, w) },
                   else_branch = e() => (float[N,8] q) { q = Neg(h) }>
        y = Tanh(b)
    }""",
        w=noise(8, 8, scale=0.3),
    )
    assert converted(path, {"x": noise(2, 8), "c": np.array(True)})[0] < 2e-3


def test_quantised_regions_pass_through():
    path = models.save(
        """(float[N,32] x) => (float[N,32] y) {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(w8, scale, zero)  h = MatMul(d, w)  y = MatMul(h, w32)
    }""",
        scale=0.05,
        zero=np.int8(0),
        w8=noise(32, 32, scale=20).astype(np.int8),
        w32=noise(32, 32),
    )
    feeds = [noise(4, 32)]
    manifest = trtbuild.build(path, "m.engine", data=feeds, precision="fp16", save_onnx="m.onnx")
    assert len(manifest.kept_in_fp32["quantised"]) == 4
    assert weight_types("m.onnx") == {onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16}
    assert trtbuild.verify("m.onnx", feeds, model=path).passed


STEPS = [
    "Tanh({a})", "Add({a}, {b})", "Mul({a}, {b})", "MatMul({a}, w)", "Softmax({a})", "Abs({a})",
    "Transpose({a})", "Mul({a}, big)", "Identity({a})", "Cast<to=1>({a})", "Max({a}, {b})",
]  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=8))
def test_any_graph_stays_valid_and_finite(steps):
    body = " ".join(
        f"v{n + 1} = " + step.format(a=f"v{n}", b=f"v{other % (n + 1)}")
        for n, (step, other) in enumerate(steps)
    )
    text = f"(float[8,8] v0) => (float[8,8] v{len(steps)}) {{ {body} }}"
    path = models.save(text, w=noise(8, 8, scale=0.4), big=300.0)
    assert np.isfinite(converted(path, {"v0": noise(8, 8, seed=3)})[0])


def test_a_bit_cast_keeps_its_width():
    model = load_model(
        models.save("(int32[4] x) => (float[4] y) { y = BitCast<to=1>(x) }", opset=26)
    ).ir
    normalise(model)
    downcast_model(model, ir.DataType.FLOAT16, None)
    assert [node.outputs[0].dtype for node in model.graph] == [ir.DataType.FLOAT]


def test_a_model_that_imports_only_the_ml_domain():
    text = """<ir_version: 10, opset_import: ["ai.onnx.ml": 5]>
        model (float[N,1] x) => (float[N,1] y) {
            y = ai.onnx.ml.TreeEnsemble<n_targets=1, tree_roots=[0], nodes_featureids=[0],
                nodes_modes=uint8[1] {0}, nodes_splits=float[1] {0.5}, nodes_trueleafs=[1],
                nodes_truenodeids=[0], nodes_falseleafs=[1], nodes_falsenodeids=[1],
                leaf_targetids=[0, 0], leaf_weights=float[2] {3, 7}>(x) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    x = np.float32([[0], [1]])
    trtbuild.build("model.onnx", "m.trtb", data=[x], precision="fp16", save_onnx="m.onnx")
    assert trtbuild.load("m.onnx").run(x)["y"].tolist() == [[3], [7]]


def test_opset_8s_scan_is_not_converted_to_one_with_no_batch():
    text = """(float[1,2] first, float[1,3,2] x) => (float[1,2] y) {
        y = Scan<num_scan_inputs=1, body = step (float[2] a, float[2] b) => (float[2] c) {
            c = Add(a, b) }>("", first, x) }"""
    feed = {"first": noise(1, 2), "x": noise(1, 3, 2)}
    with pytest.raises(trtbuild.InputError, match="cannot convert the model from opset 8"):
        trtbuild.build(models.save(text, opset=8), "m.trtb", data=[feed], precision="bf16")


@pytest.mark.parametrize(
    ("length", "measured", "count"), [(2, True, 1), (2, False, 3), ("L", True, 3)]
)
def test_a_sum_keeps_what_follows_in_fp32_unless_its_magnitude_is_known(length, measured, count):
    body = "s = ReduceSum(x, axes)  r = Relu(s)  y = MatMul(r, w)"
    path = models.save(
        f"(float[N,{length},8] x) => (float[N,1,8] y) {{ {body} }}", axes=[1], w=noise(8, 8)
    )
    error, kept = converted(path, {"x": noise(3, 2, 8)}, measured=measured)
    assert error < 2e-3 and len(kept["sum that grows with its axis"]) == count


@pytest.mark.parametrize(("divided", "is_kept"), [("x", False), ("z", True)])
def test_a_guarded_division_spreads_unless_it_gives_unit_vectors(divided, is_kept):
    body = f"n = ReduceL2<axes=[1]>(x)  c = Max(eps, n)  u = Div({divided}, c)  y = MatMul(u, w)"
    path = models.save(
        f"(float[N,8] x, float[N,8] z) => (float[N,8] y) {{ {body} }}", eps=1e-12, w=noise(8, 8)
    )
    error, _ = converted(path, {"x": noise(3, 8), "z": noise(3, 8, seed=1)})
    assert error < 2e-3 and (weight_types("narrow.onnx") == {onnx.TensorProto.FLOAT}) == is_kept
