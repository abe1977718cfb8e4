"""Triton's repository, trtexec's flags and the HTML page."""

import json
import shlex
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest
from google.protobuf import text_format

import trtbuild
from tests import models
from tests.conftest import has_gpu
from tests.cut_models import CASES
from tests.models import noise
from trtbuild.api.bench import Benchmark, against
from trtbuild.artifact.storage import read_manifest
from trtbuild.project.trtexec import parse
from trtbuild.runtime.bench import Latency, Timing

ODD = 'a "b":0 <script>|[red]输入\\'


def config(name="m"):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    return text_format.Parse(
        Path(f"repo/{name}/config.pbtxt").read_text(), schema.ModelConfig()
    ), schema


def oddly_named():
    model = onnx.load(models.relu())
    model.graph.input[0].name = model.graph.node[0].input[0] = ODD
    onnx.save(model, "model.onnx")
    trtbuild.collect("model.onnx", [noise(1, 4), noise(3, 9)], "r.pbtxt")
    trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt")


def test_triton_gets_every_profile_and_the_real_types(cli):
    feeds = [{"a": noise(b, t), "len": [1] * b} for b, t in [(1, 8), (2, 8), (2, 8), (6, 900)]]
    trtbuild.build(models.lengths(), "m.engine", data=feeds, profiles=2, precision="fp16")
    cli("export triton m.engine -o repo")
    found, schema = config()
    assert (found.platform, found.max_batch_size) == ("tensorrt_plan", 6)
    assert list(found.instance_group[0].profile) == ["0", "1"]
    tensors = [
        (t.name, t.data_type, list(t.dims), t.HasField("reshape"))
        for t in (*found.input, *found.output)
    ]
    assert tensors == [
        ("a", schema.TYPE_FP32, [-1], False),
        ("len", schema.TYPE_INT64, [1], True),
        ("y", schema.TYPE_FP32, [-1], False),
    ]
    assert Path("repo/m/1/model.plan").read_bytes() == Path("m.engine").read_bytes()


@pytest.mark.parametrize(
    ("body", "rows", "dims"),
    [
        ("y = ReduceSum<keepdims=0>(x, first)", (1, 4), [[-1, 8], [8]]),
        ("y = Relu(x)", (4, 4), [[4, 8], [4, 8]]),
    ],
)
def test_triton_does_not_batch_what_has_no_batch(cli, body, rows, dims):
    model = models.save(f"(float[N,8] x) => (float[] y) {{ {body} }}", first=[0])
    trtbuild.build(model, "m.engine", data=[noise(n, 8) for n in rows])
    cli("export triton m.engine -o repo")
    found, _ = config()
    assert (found.max_batch_size, [list(t.dims) for t in (*found.input, *found.output)]) == (
        0,
        dims,
    )


def test_a_bundle_becomes_a_python_model(cli):
    trtbuild.build(CASES["nms"].save(), "m.trtb", data=CASES["nms"].feeds)
    assert "cannot load a bundle" in cli("export triton m.trtb -o repo --name net").stderr
    found, _ = config("net")
    assert (found.backend, found.max_batch_size, list(found.output[0].dims)) == (
        "python",
        0,
        [-1, 3],
    )
    compile(Path("repo/net/1/model.py").read_text(), "model.py", "exec")
    cli("inspect repo/net/1/engine.trtb")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_an_odd_name_stays_text_everywhere(cli):
    from xml.etree import ElementTree

    oddly_named()
    cli("export triton m.engine -o repo")
    assert config()[0].input[0].name == ODD
    for file in ("m.engine", "r.pbtxt", "model.onnx"):
        assert ODD in cli(f"inspect {file} --html page.html").stdout
        assert ODD in Page("page.html").text
        assert "script" not in Page("page.html").tags
    Path("log.jsonl").write_text(json.dumps({ODD: [9, 9]}))
    cli("ranges covers r.pbtxt log.jsonl --junit r.xml --markdown r.md", status=1)
    assert ODD in ElementTree.parse("r.xml").find(".//failure").text
    assert r"&lt;script&gt;\|\[red\]输入" in Path("r.md").read_text()
    flags = shlex.split(cli("inspect r.pbtxt --flags trtexec").stdout)
    assert parse(["--onnx=model.onnx", *flags]).options.given_shapes()[0]["max"] == {ODD: (3, 9)}


def test_the_page(cli):
    models.samples(CASES["a filter"].feeds)
    CASES["a filter"].save()
    options = "--backend rtx --plugins none --precision fp16"
    cli(f"build model.onnx --data data {options} -o m.trtb --save-onnx m.onnx")
    Path("v.json").write_text(cli("verify m.onnx data --model model.onnx --json").stdout)
    assert "Sizes collected" in cli("inspect m.trtb --html page.html --verification v.json").stdout
    page = Page("page.html")
    assert page.tags.count("svg") == 1
    assert page.tags.count("li") == 3
    for words in ("has no such operator", "kept in FP32", "3 of 3 cases", "Same top class"):
        assert words in page.text
    assert (
        "does not hold a benchmark"
        in cli("inspect m.trtb --html page.html --benchmark v.json", status=2).stderr
    )


def test_a_slowdown_against_a_baseline():
    def result(*times):
        timings = [
            Timing({"x": (n,)}, 0, Latency(t, t, t), Latency(t, t, t)) for n, t in enumerate(times)
        ]
        return Benchmark("a GPU", None, "fp16", 0, 1, timings)

    assert [r.passed for r in against(result(100, 100), result(105, 106, 1), 0.05)] == [True, False]
    with pytest.raises(trtbuild.InputError, match="none of these shapes"):
        against(result(), result(1), 0.05)


def test_trtexec_builds_in_fp16_with_two_profiles(cli):
    model = onnx.load(models.dense())
    model.graph.input[0].name = model.graph.node[0].input[0] = "x:0"
    onnx.save(model, "model.onnx")
    cli(
        "trtexec --onnx=model.onnx --saveEngine=out/m.trt --fp16 --explicitBatch --skipInference --noTF32 "
        "--profile=1 --minShapes='x:0':8x32 --maxShapes='x:0':64x32 --profile=0 --optShapes=x*:2x32 "
        "--memPoolSize=workspace:1G --builderOptimizationLevel=2"
    )
    manifest = read_manifest(Path("out/m.trt"))
    assert [[p["x:0"].min[0], p["x:0"].opt[0], p["x:0"].max[0]] for p in manifest.profiles] == [
        [2, 2, 2],
        [8, 64, 64],
    ]
    assert (manifest.precision, manifest.options["workspace"], manifest.options["tf32"]) == (
        "fp16",
        2**30,
        False,
    )
    flags = shlex.split(cli("inspect out/m.trt --flags trtexec").stdout)
    assert len(parse(["--onnx=m", *flags]).options.given_shapes()) == 2
    assert "--trt-max-shapes 'x:0:[64,32]'" in cli("inspect out/m.trt --flags polygraphy").stdout


def test_trtexecs_shapes_alone_fix_the_profile(cli):
    models.dense()
    done = cli("trtexec --onnx=model.onnx --saveEngine=m.bin --shapes=x:3x32 --workspace=256")
    assert read_manifest(Path("m.bin")).profiles[0]["x"].max == (3, 32)
    assert "Throughput" in done.stdout if has_gpu() else "is not run" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--int4", "has no --int4"),
        ("--minshapes=x:1x32", "did you mean '--minShapes'"),
        ("--saveEngine m.engine", "--saveEngine=VALUE"),
        ("--memPoolSize=dlaSRAM:1", "dlaSRAM"),
        ("--profile=1 --optShapes=x:1x32", "is missing"),
        ("--hardwareCompatibilityLevel=hopper", "cannot be 'hopper'"),
        ("--optShapes=x:1x32 --shapes=x:2x32", "above the max of 1"),
        ("--builderOptimizationLevel=9", "--builderOptimizationLevel is out of range"),
        ("--optShapes=z:1x32", "Shapes: the model has no input 'z'"),
        ("", "trtbuild collect"),
    ],
)
def test_trtexec_refuses(cli, flags, words):
    models.dense()
    assert words in cli(f"trtexec --onnx=model.onnx {flags}", status=2).stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [("ran", "ranges"), ("ranges co", "covers"), ("build m.onnx --precision b", "bf16")],
)
def test_shell_completion(words, expected):
    from click.testing import CliRunner

    from trtbuild.cli.main import main

    env = {
        "_TRTBUILD_COMPLETE": "bash_complete",
        "COMP_WORDS": f"trtbuild {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert CliRunner().invoke(main, env=env, prog_name="trtbuild").stdout == f"plain,{expected}\n"
