import json
import os
import signal
from pathlib import Path

import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.artifact.backends import RTX, TENSORRT, Backend, choose, gpu_conflict, installed
from trtbuild.gpu.devices import Gpu, survey
from trtbuild.options.builder import BuilderSettings
from trtbuild.precisions import FP8

BUILD = "build model.onnx -o m.engine --opt-shapes x:2x32"
needs_rtx = pytest.mark.skipif(not installed(RTX), reason="needs TensorRT-RTX")


def test_the_manifest_describes_the_engine(cli):
    models.dense()
    models.samples({"x": noise(n, 32)} for n in (1, 4, 4, 8))
    cli("collect model.onnx data")
    cli("build model.onnx --ranges shape_range_info.pbtxt --precision fp16 -o m.engine")
    manifest = json.loads(cli("inspect m.engine --json").stdout)
    assert manifest == json.loads(Path("m.engine.json").read_text())
    assert (manifest["format"], manifest["precision"]) == (1, "fp16")
    assert manifest["backend"]["version"] == installed(manifest["backend"]["name"]).version
    assert manifest["profiles"] == [{"x": {"min": [1, 32], "opt": [4, 32], "max": [8, 32]}}]
    assert manifest["segments"][0]["size"] == Path("m.engine").stat().st_size
    assert "1x32  4x32  8x32" in cli("inspect m.engine").stdout


@needs_rtx
def test_builder_options_are_recorded(cli):
    models.dense()
    cli(
        f"{BUILD} --backend rtx --workspace 1GiB --optimization-level 1 --no-tf32",
        "--target=sm86,sm89",
    )
    manifest = json.loads(Path("m.engine.json").read_text())
    assert manifest["targets"] == ["sm86", "sm89"]
    expected = {"workspace": 2**30, "optimization_level": 1, "tf32": False}
    assert expected.items() <= manifest["options"].items()


@needs_rtx
@pytest.mark.parametrize(
    "flag",
    ["--timing-cache t.cache", "--hardware-compatibility ampere-plus", "--version-compatible"],
)
def test_an_option_that_rtx_lacks_is_refused_by_name(cli, flag):
    models.dense()
    assert f"has no {flag.split()[0]}" in cli(f"{BUILD} --backend rtx {flag}", status=3).stderr


def test_an_option_that_tensorrt_lacks_is_refused_by_name():
    with pytest.raises(trtbuild.MachineError, match="has no --target"):
        BuilderSettings(targets=("sm89",)).check(Backend(TENSORRT, "10.9.0"))


def test_tensorrt_is_refused_without_it_or_a_gpu():
    with pytest.raises(trtbuild.MachineError, match=r"not installed|without a GPU"):
        choose("tensorrt", None)


def test_a_misspelt_option():
    with pytest.raises(trtbuild.InputError, match="did you mean 'precision'"):
        trtbuild.build(models.dense(), "m.engine", presicion="fp16")


@needs_rtx
def test_all_unsupported_nodes_are_listed_together(cli):
    models.save("""(float[4,4] x) => (float d, int64[2,K] n, float[4,4] y, float[4,4] z) {
        [first] d = Det(x)  [second] n = NonZero(x)  [third] m = acme.Magic(x)  y = Relu(m)
        [fourth] z = Hardmax<axis=0>(x)
    }""")
    error = cli("build model.onnx -o m.engine --backend rtx --plugins none", status=3).stderr
    assert all(node in error for node in ("first (Det)", "second (NonZero)", "third (acme.Magic)"))
    assert "fourth" not in error


def test_a_crash_of_the_builder_is_contained():
    def kill(phase, done, total):
        if phase == "Parsing":
            for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
                if b"trtbuild.backend.worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                    os.kill(int(child), signal.SIGKILL)

    Path("m.engine").write_text("old")
    with pytest.raises(trtbuild.MachineError, match=r"crashed \(SIGKILL\)"):
        trtbuild.build(models.dense(), "m.engine", opt_shapes="x:2x32", progress=kill)
    assert Path("m.engine").read_text() == "old"


def test_the_builder_reports_its_progress():
    phases = set()
    trtbuild.build(
        models.dense(), "m.engine", opt_shapes="x:2x32", progress=lambda name, *_: phases.add(name)
    )
    assert "Building engine" in phases


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o model.onnx", "end it in .engine"),
        ("-o model.onnx/m.engine", "not a writable folder"),
        ("-o m.engine --save-onnx model.onnx", "would overwrite"),
    ],
)
def test_hopeless_outputs(cli, flags, words):
    models.dense()
    assert words in cli(f"build model.onnx {flags}", status=2).stderr


def test_an_engine_that_is_not_what_its_manifest_says(cli):
    models.dense()
    models.samples([{"x": noise(2, 32)}])
    cli(BUILD)
    manifest = Path("m.engine.json")
    good = json.loads(manifest.read_text())
    other = good | {"backend": good["backend"] | {"version": "1.0.0.1"}}
    for text, status, words in [
        (json.dumps(other), 3, "the engine was built with"),
        (json.dumps(good | {"format": 99}), 2, "upgrade trtbuild"),
        (json.dumps(good | {"inputs": 3}), 2, "is damaged"),
        (json.dumps(good | {"profiles": []}), 2, "is damaged"),
        ("{", 2, "is damaged"),
    ]:
        manifest.write_text(text)
        assert words in cli("run m.engine data -o out", status=status).stderr
    manifest.write_text(json.dumps(good))
    os.truncate("m.engine", 100)
    assert "not the engine that its manifest describes" in cli("inspect m.engine", status=2).stderr
    manifest.unlink()
    assert "has no manifest" in cli("inspect m.engine", status=2).stderr


@pytest.mark.parametrize(
    ("backend", "targets", "capability", "words"),
    [
        (Backend(RTX, "1.7.1"), (), (9, 0), "refuse compute capability 9.0"),
        (Backend(RTX, "1.6.1"), (), (9, 0), None),
        (Backend(RTX, "1.7.1"), (), (7, 5), "--target sm75"),
        (Backend(RTX, "1.7.1"), ("sm86",), (8, 9), "it is built for sm86"),
        (Backend(RTX, "1.7.1"), (), (7, 0), "needs sm75"),
        (Backend(TENSORRT, "10.9.0"), ("sm80",), (9, 0), "build it on this GPU"),
        (Backend(TENSORRT, "10.9.0"), ("sm90",), (9, 0), None),
    ],
)
def test_which_engines_run_on_which_gpus(backend, targets, capability, words):
    conflict = gpu_conflict(backend, targets, Gpu(0, "a GPU", capability))
    assert conflict is None if words is None else words in str(conflict)


def test_fp8_does_not_run_before_sm89():
    old, new = (gpu_conflict(Backend(RTX, "1.7.1"), (), Gpu(0, "a GPU", (8, n)), None, FP8) for n in (6, 9))  # fmt: skip
    assert "FP8 needs sm89" in str(old) and new is None


@pytest.mark.skipif(bool(survey().gpus), reason="this machine has a GPU")
def test_without_a_gpu(cli):
    models.dense()
    models.samples([{"x": noise(2, 32)}])
    cli(BUILD)
    for command in (
        "run m.engine data -o out",
        "verify m.engine data --model model.onnx",
        "bench m.engine",
    ):
        assert "needs an NVIDIA GPU" in cli(command, status=3).stderr
    assert "can build engines here" in cli("doctor").stdout
    assert not json.loads(cli("doctor --require-gpu --json", status=3).stdout)["can_run"]
