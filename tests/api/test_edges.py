"""`--outputs`, `--io-precision` and `--preprocess`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.api.rebuild import grow
from trtbuild.artifact.storage import read_manifest
from trtbuild.calibration.images import Pictures
from trtbuild.compiler.edges import apply_edges, edges_asked_for
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.runtime.edges import normalised
from trtbuild.shapes.ranges import Point

NORMAL = "--mean 0.5,0.4,0.3 --std 0.2,0.3,0.4 --bgr"


@pytest.fixture
def photos():
    Path("photos").mkdir()
    for n, size in enumerate(((16, 24), (32, 20))):
        pixels = np.random.default_rng(n).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{n}.png")
    models.convnet()


def ends(manifest):
    return [(spec.name, spec.dtype) for spec in (*manifest.inputs, *manifest.outputs)]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_all_three_from_toml_with_a_range_file_and_then_grown(cli, photos):
    cli(f"collect model.onnx photos {NORMAL}")
    Path("trtbuild.toml").write_text("""[engines.m]
model = "model.onnx"
output = "m.engine"
ranges = "shape_range_info.pbtxt"
verify-data = "photos"
save-onnx = "saved.onnx"
precision = "fp16"
outputs = ["f", "y"]
io-precision = "fp16"
preprocess = true
mean = [0.5, 0.4, 0.3]
std = [0.2, 0.3, 0.4]
bgr = true
""")
    cli("sync")
    manifest = read_manifest(Path("m.engine"))
    assert ends(manifest) == [("x", "uint8"), ("f", "float16"), ("y", "float16")]
    assert (manifest.profiles[0]["x"].max, manifest.checked.samples) == ((1, 32, 24, 3), 2)
    for flags in ("--model model.onnx", f"--model model.onnx {NORMAL}"):
        assert "2 of 2 cases" in cli(f"verify saved.onnx photos {flags}").stdout
    assert "built in" in cli("run saved.onnx photos -o out --mean 0.1", status=2).stderr
    assert (
        "other way round" in cli("verify model.onnx photos --against saved.onnx", status=2).stderr
    )

    cli(f"run model.onnx photos -o floats {NORMAL}")
    cli(f"run saved.onnx photos -o bytes {NORMAL} --record seen.pbtxt")
    got, want = (np.load(f"{name}/000001.npz")["y"] for name in ("bytes", "floats"))
    assert models.relative_error(got, want) < 5e-3
    assert trtbuild.Collection.read(Path("seen.pbtxt")).ranges["x"].max == (1, 3, 32, 24)

    assert grow(Path("m.engine"), Point({"x": (1, 40, 24, 3)}))
    assert read_manifest(Path("m.engine")).profiles[0]["x"].max == (1, 64, 24, 3)
    assert trtbuild.Collection.read(Path("shape_range_info.pbtxt")).ranges["x"].max == (
        1,
        3,
        64,
        24,
    )
    cli("sync --check")
    options = trtbuild.BuildOptions.of(manifest)
    assert edges_asked_for(load_model("model.onnx"), options) == manifest.edges


def test_verify_sees_wrong_preprocessing_and_bisects_behind_it(cli, photos):
    cli(f"build model.onnx --data photos -o m.trtb --preprocess {NORMAL} --save-onnx saved.onnx")
    saved = onnx.load("saved.onnx")
    next(node for node in saved.graph.node if node.op_type == "Sub").op_type = "Add"
    onnx.save(saved, "saved.onnx")
    said = cli("verify saved.onnx photos --model model.onnx --bisect", status=1).stderr
    assert "the first tensor to depart is x/preprocess/Sub" in said


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["N,{},H,W", "N,H,W,{}", "{},H,W", "H,W,{}"]),
    st.sampled_from([1, 3, 4]),
    st.sampled_from(["float", "float16", "double"]),
    st.booleans(),
    st.booleans(),
)
def test_preprocessing_is_that_of_the_image_options(photos, dims, channels, dtype, bgr, each):
    kind = f"{dtype}[{dims.format(channels)}]"
    model = load_model(models.save(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}"))
    numbers = np.linspace(0.2, 0.6, channels if each else 1).tolist()
    options = trtbuild.BuildOptions(preprocess=True, mean=numbers, std=numbers[::-1], bgr=bgr)
    want = Pictures(model.inputs, options).batch_of(["photos/0.png"])
    apply_edges(model, edges := edges_asked_for(model, options))
    feed = {"x": Pictures(model.inputs, options.as_pixels()).batch_of(["photos/0.png"])}
    assert feed["x"].dtype == np.uint8 and feed["x"].shape[-1] == channels
    feed["x"] = np.ascontiguousarray(feed["x"])
    assert models.relative_error(Executor(model.ir).run(feed)["y"], want) < (
        1e-3 if "16" in dtype else 1e-6
    )
    assert np.array_equal(normalised(feed, edges.preprocess)["x"], want)


def test_outputs_drop_what_only_the_others_need(cli):
    models.dense()
    models.samples([{"x": noise(3, 32)}])
    cli("build model.onnx --data data -o m.engine --outputs a,h --outputs a --save-onnx saved.onnx")
    assert [str(s) for s in read_manifest(Path("m.engine")).outputs] == [
        "a: float32[3, 16]",
        "h: float32[3, 16]",
    ]
    assert operators("saved.onnx") == ["MatMul", "Add"]
    cli("verify saved.onnx data --model model.onnx")
    assert (
        "nothing is expected for a, h"
        in cli("verify saved.onnx data --against model.onnx", status=2).stderr
    )


@pytest.mark.parametrize(("precision", "casts"), [("fp32", 4), ("fp16", 2)])
def test_io_precision_casts_only_where_it_must(precision, casts):
    models.save(
        """(float[N,32] x, int64[N] n, float[1] idle) => (float[N,16] y, float[N,32] x, float[N] f) {
        h = MatMul(x, w)  y = Tanh(h)  f = Cast<to=1>(n) }""",
        w=noise(32, 16, scale=0.2),
    )
    data = [{"x": noise(n, 32), "n": np.arange(n), "idle": noise(1)} for n in (2, 4)]
    manifest = trtbuild.build(
        "model.onnx",
        "m.trtb",
        data=data,
        precision=precision,
        io_precision="fp16",
        save_onnx="s.onnx",
    )
    assert {dtype for name, dtype in ends(manifest) if name != "n"} == {"float16"}
    assert 0 < manifest.checked.cpu_error < 2e-3 and operators("s.onnx").count("Cast") == casts
    assert trtbuild.verify("s.onnx", data, model="model.onnx")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("y = Exp(x)", 2, "cannot hold y"),
        ("d = Sub(x, near)  y = Relu(d)", 1, "does not give the model's answers"),
    ],
)
def test_what_fp16_ends_would_spoil_is_not_built(cli, body, status, words):
    models.save(f"(float[4] x) => (float[4] y) {{ {body} }}", near=20.0)
    np.save("x.npy", np.full(4, 20.001, np.float32))
    assert (
        words
        in cli(
            "build model.onnx --data x.npy -o m.engine --io-precision fp16", status=status
        ).stderr
    )
    assert not Path("m.engine").exists()


@pytest.mark.parametrize(
    ("inputs", "flags", "words"),
    [
        ("float[1,3,8,8] x", "--outputs yy", "did you mean 'y'"),
        ("float[1,3,8,8] x", "--outputs x", "makes a tensor 'x'"),
        ("float[1,3,8,8] x", "--outputs y,", "makes a tensor ''"),
        ("float[1,3,8,8] x", "--io-precision int8", "fp16"),
        ("float[1,3,8,8] x", "--preprocess --mean 1,2", "does not suit"),
        ("float[8,8] x", "--preprocess", "no input for pictures"),
        ("uint8[1,8,8,3] x", "--preprocess", "no input for pictures"),
        ("float[1,3,8,8] x, float[1,3,8,8] z", "--preprocess", "several inputs"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(cli, inputs, flags, words):
    models.save(f"({inputs}) => (float[] y) {{ y = Cast<to=1>(x) }}")
    assert words in cli(f"build model.onnx -o m.engine {flags}", status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["m.engine", "m.trtb"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_edges_on_a_gpu(cli, photos, output, precision):
    flags = f"--precision {precision} --outputs f,y --io-precision fp16 --preprocess {NORMAL}"
    cli(f"build model.onnx --data photos -o {output} {flags}")
    assert read_manifest(Path(output)).checked.gpu
    cli(f"verify {output} photos --model model.onnx")
