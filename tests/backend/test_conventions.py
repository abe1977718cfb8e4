"""What ONNX, TensorRT, trtexec and other exporters define, as their docs and source have it."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trtbuild
from tests import models
from tests.cut_models import boxes_and_scores, pyramid
from tests.models import noise
from trtbuild.artifact import backends
from trtbuild.artifact.backends import Backend
from trtbuild.project.trtexec import parse


def built(path, feeds, output="m.trtb", **options):
    manifest = trtbuild.build(
        path, output, data=feeds, save_onnx="m.onnx", no_check=True, **options
    )
    assert trtbuild.verify("m.onnx", feeds, model=path, tolerance=1e-5)
    return manifest


@pytest.mark.parametrize("indices", [[1, 6], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    model = onnx.load(models.save("(float[3,2] x) => (float[3,4] y) { y = MatMul(x, w) }"))
    parts = (
        numpy_helper.from_array(np.float32([2, 3]), "w"),
        numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 4]))
    onnx.save(model, "model.onnx")
    built("model.onnx", [x := noise(3, 2)], "m.engine")
    np.testing.assert_allclose(trtbuild.load("m.onnx").run(x)["y"][:, 1:3], x * [2, 3], 1e-6)


def test_the_default_domain_spelt_out(cli):
    text = "(float[1,8,9,9] x, float[2,4] b, int64[2] i) => (float[] y) { y = RoiAlign(x, b, i) }"
    model = onnx.load(models.save(text))
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    onnx.save(model, "model.onnx")
    assert "opset 17" in cli("inspect model.onnx").stdout
    assert trtbuild.build("model.onnx", "m.trtb", plugins="fpn").fusions["fpn"] == 1


@pytest.mark.parametrize("output", ["m.engine", "m.trtb"])
@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("(float[1,3] x, int64[1,2] n) => (float[] y) { s = Reshape(n, flat)  y = Expand(x, s) }", ([[2, 3]], [[5, 3]])),
        ("""(float[1,3] x, int64 n) => (float[] y) { h, y = Loop<body = b (int64 i, bool go, float[1,3] s)
            => (bool on, float[1,3] t, float[1,3] u) { on = Identity(go)  t = Tanh(s)  u = Identity(t) }>(n, yes, x) }""", (2, 5)),
    ],
)  # fmt: skip
def test_shape_tensors_of_other_kinds(text, values, output):
    feeds = [{"x": noise(1, 3), "n": n} for n in values]
    manifest = built(models.save(text, flat=[-1], yes=True), feeds, output)
    assert [segment.kind for segment in manifest.segments] == ["tensorrt"]
    assert manifest.profiles[0]["n"].values.max == tuple(np.ravel(values[1]))


def test_a_pads_fill_is_no_shape_tensor():
    path = models.save(
        "(int64[3] x, int64 id) => (int64[5] y) { y = Pad(x, pads, id) }", pads=[0, 2]
    )
    assert trtbuild.build(path, "m.engine").profiles[0]["id"].values is None


@pytest.mark.parametrize(
    ("start", "end", "count"), [(-10, -99, 1), (-10, 2, 0), (-1, 2**63 - 1, 5)]
)
@pytest.mark.parametrize("length", [5, "N"])
def test_a_slice_that_steps_back(start, end, count, length):
    text = f"""(float[{length}] x) => (int64[1] n, float[1] v) {{ s = Slice(x, a, b, zero, back)
        m = Shape(s)  n = Neg(m)  v, i = TopK(x, one) }}"""
    path = models.save(text, a=[start], b=[end], zero=[0], back=[-1], one=[1])
    assert not trtbuild.build(path, "m.trtb", data=[noise(5)], save_onnx="m.onnx").checked.dropped
    assert trtbuild.load("m.onnx").run(noise(5))["n"] == [-count]


def test_attributes_as_lists_of_one():
    def detections(coding, background):
        text = f"""(float[1,50,4] b, float[1,50,2] s) => (int32[] n, float[] x, float[] y, int32[] z) {{
            n, x, y, z = acme.EfficientNMS_TRT<box_coding={coding}, background_class={background}>(b, s) }}"""
        scene = boxes_and_scores(50)
        return trtbuild.load(models.save(text)).run({"b": scene["boxes"], "s": scene["scores"].mT})

    np.testing.assert_equal(detections([1], [0]), detections(1, 0))
    with pytest.raises(trtbuild.InputError, match="takes one value"):
        detections([1, 0], -1)


def test_mmdeploy_pools_by_maximum_and_ignores_surplus_strides():
    def pooled(attributes):
        text = f"""(float[R,5] rois, float[1,8,16,16] p2, float[1,8,8,8] p3) => (float[] y) {{
            y = acme.MMCVMultiLevelRoiAlign<{attributes}>(rois, p2, p3) }}"""
        return trtbuild.load(models.save(text)).run(dict(list(pyramid(64, 64, 5).items())[:3]))["y"]

    plain = pooled("featmap_strides=[4.0, 8.0, 16.0, 32.0]")
    assert (plain == pooled("featmap_strides=[4.0, 8.0], pool_mode=0")).all()
    assert plain.mean() > pooled("featmap_strides=[4.0, 8.0], pool_mode=1").mean()


@pytest.mark.parametrize(
    ("outputs", "body", "words"),
    [
        (", float[1,32,4,4] protos", "y = Relu(x)  protos = Relu(p)", "mask prototypes"),
        ("", "a, b, c = Split<axis=1>(x, parts)  s = Sigmoid(b)  y = Concat<axis=1>(a, s, c)", "no probabilities"),
        ("", "y, i = TopK(x, k)", "already selected"),
    ],
)  # fmt: skip
def test_a_head_with_more_than_classes_is_refused(cli, outputs, body, words):
    text = f"(float[1,39,200] x, float[1,32,4,4] p) => (float[] y{outputs}) {{ {body} }}"
    models.save(text, parts=[4, 3, 32], k=[99])
    command = "build model.onnx --append-nms -o m.trtb --save-onnx m.onnx"
    assert words in cli(command, status=2).stderr
    cli(command, "--nms-classes", 3)
    feed = {"x": np.abs(noise(1, 39, 200)), "p": noise(1, 32, 4, 4)}
    assert trtbuild.load("m.onnx").run(feed)["det_classes"].max() == 2
    assert trtbuild.verify("m.onnx", [feed], model="model.onnx")


def test_trtexec_gets_no_shapes_for_a_static_model(cli):
    for dim, flags in (("2", 0), ("N", 3)):
        path = models.save(f"(float[{dim}] x) => (float[{dim}] y) {{ y = Relu(x) }}")
        trtbuild.collect(path, [noise(2)], "r.pbtxt")
        trtbuild.build(path, "m.engine", ranges="r.pbtxt")
        for source in ("m.engine", "r.pbtxt", "r.pbtxt --model model.onnx"):
            assert len(shlex.split(cli(f"inspect --flags trtexec {source}").stdout)) == flags


def test_trtexec_finds_a_library_by_its_bare_name(cli, monkeypatch):
    Path("lib").mkdir()
    Path("lib/libmine.so").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", "nowhere:lib")
    found = parse(["--onnx=m.onnx", "--plugins=libmine.so", "--staticPlugins=libm.so.6"])
    assert [Path(path).is_file() for path in found.options.plugin_libraries] == [True, True]
    assert (
        "--staticPlugins" in cli(f"trtexec --onnx={models.relu()} --plugins=no.so", status=2).stderr
    )


@pytest.mark.parametrize(
    ("here", "portable", "loads"),
    [
        ("11.0.0", True, True),
        ("11.0.0", False, False),
        ("10.1.0", True, False),
        ("12.0", True, False),
    ],
)
def test_a_version_compatible_engine_of_tensorrt_10_may_load_in_11(
    monkeypatch, here, portable, loads
):
    monkeypatch.setattr(backends, "installed", lambda name: Backend(name, here))
    if loads:
        assert backends.loader_for(Backend("tensorrt", "10.8.0"), portable).version == here
    else:
        with pytest.raises(trtbuild.MachineError, match="was built with"):
            backends.loader_for(Backend("tensorrt", "10.8.0"), portable)


@pytest.mark.parametrize("inputs", ["", ", float[512] m, float[512] v"])
def test_a_training_batch_norm_overwrites_no_input_and_no_weight(inputs):
    stats = {"m": noise(512), "v": np.abs(noise(512, seed=1)) + 1}
    text = f"""(float[2,512,4] x{inputs}) => (float[512] z) {{
        y, a, b = BatchNormalization<training_mode=1>(x, g, g, m, v)  z = Add(a, b) }}"""
    model = models.save(text, g=noise(512), **({} if inputs else stats))
    feed = {"x": noise(2, 512, 4)} | (stats if inputs else {})
    trtbuild.collect(model, [feed])
    with trtbuild.load(model) as session:
        np.testing.assert_array_equal(session.run(feed)["z"].copy(), session.run(feed)["z"])
    np.testing.assert_array_equal(stats["m"], noise(512))
