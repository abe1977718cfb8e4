"""Builds in INT8 and FP8, whose saved graphs are run on samples that the build never had."""

import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.models import noise, relative_error
from tests.quantised_models import mlp, pictures, residual, rows
from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import staging_folder
from trtbuild.artifact.storage import read_manifest
from trtbuild.progress import silent

BOTH = pytest.mark.parametrize("precision", ["int8", "fp8"])


def build(data, precision="int8", output="m.engine", **options):
    options = {"precision": precision, "save_onnx": "q.onnx", "data": data} | options
    return trtbuild.build("model.onnx", output, **options).quantisation


def error_on(feeds, output="y"):
    with trtbuild.load("model.onnx") as original, trtbuild.load("q.onnx") as quantised:
        got, wanted = ([s.run(f)[output].ravel() for f in feeds] for s in (quantised, original))
    return relative_error(np.concatenate(got), np.concatenate(wanted))


def reasons(done):
    return {layer.tensor: layer.left for layer in done.layers}


def stored():
    graph = onnx.load("q.onnx").graph
    return graph, {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}


def cache(**limits):
    lines = (f"{name}: {struct.pack('>f', limit / 127).hex()}\n" for name, limit in limits.items())
    Path("old.cache").write_text("TRT-8601-EntropyCalibration2\n" + "".join(lines))
    return "old.cache"


@BOTH
def test_products_get_symmetric_pairs_with_fp16_around_and_the_error_that_is_reported(precision):
    mlp()
    done = build(rows(32), precision)
    assert (done.share, done.calibrated, done.held_out) == (pytest.approx(1), 24, 8)
    assert 0.005 < done.error == pytest.approx(error_on(rows(seed=100)), rel=0.25)
    graph, arrays = stored()
    makers = {node.output[0]: node for node in graph.node}
    for product in (node for node in graph.node if node.op_type in ("MatMul", "Gemm")):
        x, weights = (makers[name] for name in product.input[:2])
        assert (x.op_type, makers[x.input[0]].op_type) == ("DequantizeLinear", "QuantizeLinear")
        levels, scales, zeros = (arrays[name] for name in weights.input)
        assert levels.dtype.name == {"int8": "int8", "fp8": "float8_e4m3fn"}[precision]
        assert scales.dtype == np.float16 and not zeros.any() and not arrays[x.input[2]].any()
        assert scales.shape == (levels.shape[product.op_type == "MatMul"],)
    assert trtbuild.verify("q.onnx", rows(4, seed=100), model="model.onnx")


@BOTH
def test_a_convolutions_skip_connection_is_quantised_and_a_products_is_not(precision):
    residual()
    assert reasons(build(pictures(), precision)) == {"a": None, "n": None, "s": None}
    assert error_on(pictures(3, seed=50)) < 0.08
    models.save(
        "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  y = Add(x, h) }", w=noise(32, 32)
    )
    assert reasons(build(rows(), precision)) == {"h": None}
    assert error_on(rows(seed=50)) < 0.06


def test_a_depthwise_convolution_has_int8_alone():
    residual(groups=16)
    assert not any(reasons(build(pictures())).values()) and error_on(pictures(3, seed=50)) < 0.03
    left = reasons(build(pictures(), "fp8"))
    assert "no grouped Conv in FP8" in left["n"] and left["s"] == "its convolution is not quantised"


def test_an_outlier_moves_into_the_weights_or_else_its_layer_is_left():
    mlp(loud=300)
    done = build(rows(32))
    assert done.share == pytest.approx(1) and done.layers[1].scaling.method.startswith("smoothed")
    assert error_on(rows(seed=100)) < 0.1
    done = build(rows(32), smoothing=False)
    assert [name for name, why in reasons(done).items() if why] == ["g"]
    assert done.layers[1].harm > 0.3 > 0.1 > error_on(rows(seed=100))
    assert build(rows(32), smoothing=False, error_budget=10).share == pytest.approx(1)
    assert error_on(rows(seed=100)) > 0.3


def test_a_tighter_budget_holds_on_new_samples_and_none_leaves_fp16(caplog):
    mlp()
    assert 0 < build(rows(32), "fp8", error_budget=0.055).share < 1
    assert error_on(rows(seed=100)) < 0.055
    assert build(rows(), error_budget=0).share == 0 and "only 0% of the" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "y = MatMul(x, w)",
        "h = MatMul(x, w)  y = Add(b, h)",
        "y = Gemm<alpha=0.5, beta=2.0>(x, w, b)",
        "t = Transpose(w)  i = Identity(x)  y = Gemm<transB=1>(i, t, b)",
    ],
)
def test_the_bias_makes_up_for_rounded_weights_however_it_is_spelt(text):
    models.save(f"(float[N,64] x) => (float[N,32] y) {{ {text} }}", w=noise(64, 32), b=noise(32))
    feeds = [{"x": 2 + noise(64, 64, seed=seed)} for seed in range(9)]
    assert build(feeds[1:], "fp8").share == 1
    with trtbuild.load("model.onnx") as original, trtbuild.load("q.onnx") as quantised:
        lost = quantised.run(feeds[0])["y"] - original.run(feeds[0])["y"]
    assert lost.mean(0).std() < 0.3 * lost.std()  # With no correction it is 0.65.


def test_what_gains_nothing_or_cannot_be_measured_is_left_with_its_reason():
    models.save(
        """(float[N,32] x) => (float[N,8] narrow, float[N,N] y, float[1,32] one, float[N,32] kept, float[N,32] after) {
        narrow = MatMul(x, w8)  h = MatMul(x, w)  t = Transpose(h)  y = MatMul(h, t)
        mean = ReduceMean<axes=[0]>(x)  one = MatMul(mean, w)  kept = MatMul(h, w)
        best = ArgMax<axis=1, keepdims=0>(h)  row = Gather(w, best)  after = MatMul(row, w)
    }""",
        w=noise(32, 32, scale=0.2),
        w8=noise(32, 8),
    )
    assert reasons(build(rows(), keep_fp32=["kept"])) == {
        "narrow": "it has fewer than 16 channels",
        "h": None,
        "y": "its second operand is not a weight",
        "one": "it multiplies one row",
        "kept": "it stays in FP32: asked for",
        "after": "a selection or noise comes first, so its error is unknown",
    }


def test_a_range_file_gives_what_its_samples_give_in_build_sync_and_trtexec(cli):
    mlp()
    data = models.samples(rows())
    cli("collect model.onnx data --calibrate -o r.pbtxt")
    expected = build(data)
    shown = cli("build model.onnx --ranges r.pbtxt --precision int8 -o a.trtb").stdout
    assert "Quantised 100.0% of the multiply-adds" in shown and "on 4 held-out samples" in shown
    assert f"{expected.layers[0].error:.4f}" in shown and "Checked the graph on the CPU" in shown
    cli("inspect a.trtb --html a.html")
    assert f"<td>{expected.layers[0].error:.4f}</td>" in Path("a.html").read_text()
    shapes = "--minShapes=x:4x32 --optShapes=x:5x32 --maxShapes=x:6x32"
    cli(
        f"trtexec --onnx=model.onnx --fp16 --int8 --calib=r.pbtxt {shapes} --saveEngine=b.engine --skipInference"
    )
    Path("trtbuild.toml").write_text(
        '[engines.m]\nmodel="model.onnx"\noutput="c.engine"\nranges="r.pbtxt"\nprecision="int8"'
    )
    cli("sync")
    for engine in ("a.trtb", "b.engine", "c.engine"):
        done = read_manifest(Path(engine)).quantisation
        assert [layer.scaling for layer in done.layers] == [
            layer.scaling for layer in expected.layers
        ]
    cli("sync --check")
    trtbuild.collect("model.onnx", [{"x": f["x"] * 1.5} for f in rows()], "r.pbtxt", calibrate=True)
    cli("sync --check", status=1)


def test_a_manifest_is_enough_to_make_the_same_graph_again():
    mlp(loud=300)
    build(rows())
    manifest = read_manifest(Path("m.engine"))
    options = trtbuild.BuildOptions.of(manifest)
    options = trtbuild.BuildOptions(**vars(options) | {"save_onnx": "q.onnx"})
    with staging_folder(Path("model.onnx"), Path("m.engine"), options, silent) as staging:
        assert staging.build(Recipe.of(manifest)).graph.read_bytes() == Path("q.onnx").read_bytes()


def test_tensorrts_cache_gives_the_scales(caplog):
    mlp()
    done = build(None, calib=cache(x=127 / 32, r=127 / 16, t=0), opt_shapes="x:4x32")
    assert [layer.scaling and layer.scaling.scale for layer in done.layers] == [
        1 / 32,
        1 / 16,
        None,
    ]
    assert done.layers[2].left == "the cache has no scale for its input"
    assert done.error is None and "is not measured" in caplog.text and error_on(rows()) < 0.05
    done = build(rows(), calib=cache(x=4, r=0.1, t=1))
    assert [name for name, why in reasons(done).items() if why] == ["g"] and done.calibrated == 0
    with pytest.raises(trtbuild.InputError, match="no scale for any layer"):
        build(rows(), calib=cache(other=1))


def test_one_sample_is_not_said_to_be_held_out(caplog):
    mlp()
    done = build(rows(1))
    assert (done.calibrated, done.held_out) == (1, 0) and "none is held out" in caplog.text


def test_a_model_that_came_quantised_needs_no_samples(caplog):
    models.save(
        """(float[N,32] x) => (float[N,32] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s, z)  y = MatMul(d, v)
    }""",
        s=0.05,
        z=np.int8(0),
        w=noise(32, 32, scale=20).astype(np.int8),
    )
    assert build(None, opt_shapes="x:4x32") is None and error_on(rows(2)) < 1e-3
    assert "in spite of" not in caplog.text
    build(None, "fp8", opt_shapes="x:4x32", error_budget=0.01)
    assert "in spite of --precision fp8 and --error-budget" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int8 --opt-shapes x:4x32", "collect model.onnx DATA --calibrate"),
        ("--precision int8 --data log.jsonl", "INT8 needs real samples"),
        (
            "--precision fp8 --ranges r.pbtxt",
            "r.pbtxt was not collected on this model with --calibrate",
        ),
        ("--precision fp8 --data data --target sm86,sm89", "FP8 needs sm89 or later, and not sm86"),
        (
            "--precision int8 --opt-shapes x:4x32 --calib old.cache --error-budget 0.2",
            "needs samples",
        ),
        ("--precision int8 --data data --tolerance 0.003", "lower --error-budget"),
    ],
)
def test_refusals_say_what_to_do_and_write_nothing(cli, flags, message):
    trtbuild.collect(mlp(), models.samples(rows(4)), "r.pbtxt")
    Path("log.jsonl").write_text('{"x": [4, 32]}\n')
    cache(x=4)
    status = 1 if "tolerance" in flags else 2
    assert message in cli(f"build model.onnx -o m.engine {flags}", status=status).stderr
    assert not Path("m.engine").exists()


def test_a_back_end_that_miscomputes_it_gets_a_warning(caplog):
    from tests.compiler.units import named, unit_of
    from trtbuild.compiler.decisions import Decisions
    from trtbuild.compiler.normalise import normalise
    from trtbuild.compiler.pipeline import run_passes
    from trtbuild.model.load import load_model

    normalise(model := load_model(mlp()).ir)
    done = build(rows())
    assert "give NaN" not in caplog.text
    unit = unit_of(model, backend=("tensorrt-rtx", "1.6.1"), precision="int8")
    unit.decisions = Decisions(quantised=done)
    run_passes(unit, named("convert-opset", "downcast", "quantise", "fuse-quantised"))
    assert "TensorRT-RTX 1.6.1 was seen to give NaN" in caplog.text


def test_a_product_after_one_with_no_bias_is_quantised_too():
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    models.save(text, w=noise(32, 32, scale=0.2), v=noise(32, 32, seed=1, scale=0.2))
    assert build(rows()).share == 1
    assert [node.op_type for node in stored()[0].node].count("QuantizeLinear") == 2


def test_what_is_on_the_host_or_quantised_already_is_left():
    models.save(
        """(float[N,32] x) => (float[N,32] host, float[N,32] y, int64[2] size) {
        host = MatMul(x, w)  v = DequantizeLinear(q, s)  y = MatMul(x, v)
        t = Tanh(x)  h = MatMul(t, w)  size = Shape(h)
    }""",
        w=noise(32, 32),
        q=noise(32, 32, scale=20).astype(np.int8),
        s=0.05,
    )
    done = build(rows(), output="m.trtb", on_host=["host"])
    assert reasons(done)["host"] == "it runs on the host"
    assert reasons(done)["y"] == "its weights are quantised already"
    assert not any(layer.scaling for layer in done.layers)


def test_the_calibration_is_not_overwritten_by_an_output(cli):
    trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    before = Path("r.pbtxt.calib").read_bytes()
    flags = "--ranges r.pbtxt --precision int8 --save-onnx r.pbtxt.calib"
    cli(f"build model.onnx -o m.engine {flags}", status=2)
    assert Path("r.pbtxt.calib").read_bytes() == before


@pytest.mark.parametrize(("width", "is_left"), [(1024, True), (64, False)])
def test_a_first_layer_is_left_if_it_is_little_of_the_work(width, is_left):
    models.save(
        """(float[N,16] x) => (float[N,K] y) {
        s = Tanh(x)  h = MatMul(s, w)  r = Relu(h)  g = MatMul(r, w)  y = MatMul(g, v)
    }""",
        w=noise(16, 16, scale=0.3),
        v=noise(16, width, seed=1, scale=0.3),
    )
    left = reasons(build(rows(width=16)))
    assert (bool(left["h"]), left["g"], left["y"]) == (is_left, None, None)
