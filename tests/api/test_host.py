"""The host as the last resort: by hand, and when the builder fails."""

import re
import shlex

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.artifact.backends import choose
from trtbuild.backend.builder import Builder, BuilderError
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Range

FEEDS = [{"x": noise(n, 8)} for n in (2, 5)]


def between_products(nodes, **weights):
    text = f"""(float[N,8] x) => (float[N,8] y) {{
        [first] a = MatMul(x, w)  b = Relu(a)  {nodes}  d = Tanh(c)  y = MatMul(d, w) }}"""
    return models.save(text, w=noise(8, 8), **weights)


@pytest.fixture
def failing(monkeypatch):
    """It parses, though TensorRT needs the axis to be a constant. Our rewrite of it is left out."""
    monkeypatch.setattr("trtbuild.compiler.passes.legalise.standard.table.REWRITES", ())
    nodes = "m = ReduceMin<keepdims=0>(b)  z = Mul(m, zero)  k = Cast<to=7>(z)  c = CumSum(b, k)"
    return between_products(nodes, zero=0.0)


def test_a_bundle_goes_on_with_only_the_faulty_node_on_the_host(failing, caplog):
    manifest = trtbuild.build(failing, "m.trtb", data=FEEDS)
    assert [segment.kind for segment in manifest.segments] == ["tensorrt", "host", "tensorrt"]
    assert list(manifest.segments[1].reasons) == ["c (CumSum)"]
    assert "c (CumSum) goes to the host" in caplog.text


def test_a_plan_names_the_faulty_nodes_and_saves_a_model_that_fails_alike(failing, cli):
    models.samples(FEEDS)
    said = cli("build model.onnx --data data -o m.engine", status=3).stderr
    assert "it fails on m (ReduceMin), z (Mul), k (Cast), c (CumSum)\n" in said
    _, *words = shlex.split(re.search(r"weights: (trtbuild .*)", said)[1])
    assert len(onnx.load(words[1]).graph.node) == 4
    assert "must be a build time constant" in cli("", *words, status=3).stderr


def test_the_builder_starts_again_after_it_dies():
    model, profile = load_model(models.relu()).ir, {"x": Range.exactly((2, 2))}
    with Builder(choose("auto", None), trtbuild.BuildOptions()) as builder:
        builder._process.kill()
        with pytest.raises(BuilderError, match="crashed"):
            builder.build(model, [profile])
        assert builder.build(model, [profile])[0].stat().st_size


def test_a_node_is_put_on_the_host_by_hand_and_its_cost_is_told(cli):
    between_products("c = Neg(b)"), models.samples(FEEDS)
    build = "build model.onnx --data data --on-host"
    said = cli(f"{build} first --precision fp16 -o m.trtb").stdout
    assert "first (MatMul): --on-host asks for it" in said
    assert re.search(r"50.0% of the multiply-adds, \d+ bytes copied and 1 wait", said)
    assert "did you mean 'first'" in cli(f"{build} frist -o m.trtb", status=2).stderr
    assert "needs a bundle" in cli(f"{build} first -o m.engine", status=2).stderr


@pytest.mark.parametrize("transform", ["STFT(x, step, , length)", "DFT<axis=1, onesided=1>(x)"])
def test_a_transform_whose_phase_is_taken_stays_with_onnx_runtime(transform, caplog):
    def build(use, output="m.trtb"):
        text = f"""(float[N,20,1] x) => (float[] y) {{
            f = {transform}  imaginary = Gather<axis=-1>(f, one)  {use} }}"""
        model = models.save(text, step=5, length=20, one=1, zero=0.0)
        return trtbuild.build(model, output, data=[noise(2, 20, 1)], no_check=True)

    signs = "is = Greater(imaginary, zero)  y = Cast<to=1>(is)"
    (reason,) = build(signs).segments[0].reasons.values()
    assert "a phase is taken" in reason
    assert build("y = Abs(imaginary)").host_cost is None
    build(signs, "m.engine")
    assert "a bundle keeps it on the host" in caplog.text


def test_a_resize_after_a_recurrent_layer_starts_a_plan_of_its_own():
    text = """(float[T,1,8] x) => (float[1,8,U] y) {
        h = LSTM<hidden_size=8>(x, w, w)  s = Squeeze(h, one)  t = Transpose<perm=[1,2,0]>(s)
        y = Resize(t, , twice) }"""
    model = models.save(text, w=noise(1, 32, 8), one=[1], twice=np.float32([1, 1, 2]))
    manifest = trtbuild.build(model, "m.trtb", data=[noise(n, 1, 8) for n in (3, 9)], backend="rtx")
    assert [segment.kind for segment in manifest.segments] == ["tensorrt", "tensorrt"]
