import dataclasses
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import trtbuild
from tests import models
from tests.conftest import ROOT, has_gpu
from tests.models import noise
from trtbuild.artifact.storage import read_manifest
from trtbuild.gpu.devices import find_gpu
from trtbuild.project.swap.engine import Engine, NodeArg

without_gpu = pytest.mark.skipif(bool(find_gpu()), reason="the engine might be loaded")


@pytest.fixture(autouse=True)
def model(own_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTBUILD_CACHE", str(tmp_path / "cache"))
    path = models.save(
        "(float[N,32] x) => (float[N,16] y, double[N,16] z) { y = MatMul(x, w)  z = Cast<to=11>(y) }",
        w=noise(32, 16, scale=0.2),
    )
    proto = onnx.load(path)
    proto.producer_name, proto.doc_string = "tests", "two outputs"
    onnx.helper.set_model_props(proto, {"labels": "cat\n犬"})
    onnx.save(proto, path)


@pytest.fixture
def synced(cli):
    Path("project").mkdir()
    Path("project/trtbuild.toml").write_text("""
[defaults]
model = "../model.onnx"
min-shapes = "x:1x32"
opt-shapes = "x:2x32"
max-shapes = "x:4x32"
[engines.whole]
output = "whole.engine"
""")
    cli("sync -c project/trtbuild.toml")
    return Path("project/whole.engine").absolute()


def check(session, rows, given=lambda x: x):
    x = noise(rows, 32, seed=rows)
    expected = ort.InferenceSession("model.onnx").run(None, {"x": x})
    for got, want in zip(session.run(None, {"x": given(x)}), expected, strict=True):
        assert got.dtype == want.dtype and models.relative_error(got, want) < 5e-3


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def warnings(caplog):
    return [
        r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and "swap" in r.name
    ]


class Foreign:
    """A tensor of a library that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("source", [str, Path, lambda name: Path(name).read_bytes()])
def test_with_no_engine_onnx_runtime_answers_and_that_is_logged_once(source, caplog):
    session = trtbuild.InferenceSession(
        source("model.onnx"), ort.SessionOptions(), providers=["CPUExecutionProvider"], build=False
    )
    for rows, given in enumerate((np.asarray, Foreign, ort.OrtValue.ortvalue_from_numpy), 1):
        check(session, rows, given)
    assert [text.count("ONNX Runtime answers") for text in warnings(caplog)] == [1]
    assert isinstance(session, ort.InferenceSession) and session.engines == []
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat\n犬"}
    assert not Path("cache").exists()
    with pytest.raises(ValueError, match="missing from input feed"):
        session.run(None, {})
    session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(noise(1, 32))})
    assert "only `run` uses engines" in warnings(caplog)[-1]


def test_an_engine_is_described_and_called_as_its_model_is(synced):
    plain, manifest = ort.InferenceSession("model.onnx"), read_manifest(synced)
    metadata = dataclasses.asdict(manifest.metadata)
    assert metadata == {name: getattr(plain.get_modelmeta(), name) for name in metadata}
    assert described(map(NodeArg.of, manifest.inputs)) == described(plain.get_inputs())
    engine = Engine(Path("model.onnx"), trtbuild.load("model.onnx"))
    assert described(engine.outputs) == described(plain.get_outputs())
    check(engine, 3, Foreign)
    assert [x.dtype for x in engine.run(["z", "y"], {"x": noise(1, 32)})] == ["float64", "float32"]
    with pytest.raises(trtbuild.InputError, match="no output 'w'"):
        engine.run(["w"], {"x": noise(1, 32)})


@without_gpu
def test_the_synced_engine_is_found_from_anywhere_and_only_while_it_is_fresh(synced, caplog):
    def why(source, **options):
        check(trtbuild.InferenceSession(source, **options), 2)
        return warnings(caplog)[-1]

    data, config = Path("model.onnx").read_bytes(), Path("project/trtbuild.toml")
    assert f"{synced} is not loaded: running an engine needs an NVIDIA GPU" in why(data)
    with pytest.raises(trtbuild.MachineError, match="needs an NVIDIA GPU"):
        trtbuild.InferenceSession(synced)
    config.write_text((text := config.read_text()) + 'outputs = "y"')
    assert "whole.engine" not in why("model.onnx")
    config.write_text(text)
    models.save("(float[N,32] x) => (float[N,32] y) { y = Relu(x) }")
    assert "is stale: the model changed" in why("model.onnx", config="project")
    config.write_text("[")
    Path("model.onnx").write_bytes(data)
    assert "not valid TOML" in why("model.onnx")
    with pytest.raises(trtbuild.InputError, match="not valid TOML"):
        trtbuild.InferenceSession("model.onnx", config=config)


def test_calls_are_collected_and_built_for_in_the_background(caplog):
    session = trtbuild.InferenceSession(Path("model.onnx").read_bytes(), build=True)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: check(session, rows), (2, 8, 8, 8)))
    assert session.wait(120)
    (engine,) = Path("cache/sessions").glob("*/*.trtb")
    manifest = read_manifest(engine)
    assert (manifest.profiles[0]["x"].max, manifest.checked.of) == ((10, 32), 4)
    assert session.engines == [engine.absolute()] * has_gpu()
    check(session, 40)
    assert session.wait(120) and read_manifest(engine).profiles[0]["x"].max == (50, 32)
    assert sum("built in the background" in text for text in warnings(caplog)) == 1


def test_a_failed_build_is_logged_and_the_calls_go_on(caplog):
    Path("trtbuild.toml").write_text(
        '[engines.m]\nmodel = "model.onnx"\noutput = "m.engine"\nkeep-fp32 = "absent"'
    )
    session = trtbuild.InferenceSession("model.onnx", build=True)
    for rows in (2, 3):
        check(session, rows)
        assert session.wait(120)
    first, second = warnings(caplog)
    assert "not built yet" in first and "no node or tensor 'absent'" in second


def test_a_program_that_ends_stops_its_build(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = """
import numpy, trtbuild
session = trtbuild.InferenceSession("model.onnx", build=True)
session.run(None, {"x": numpy.ones((2, 32), "f")})
print(session.wait(0.2))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.returncode, len(done.stderr.splitlines())) == ("False\n", 0, 1)
    assert not list(Path("cache/sessions").glob("*/*.trtb"))


@pytest.mark.gpu
def test_an_engine_that_is_given(synced):
    session, plain = trtbuild.InferenceSession(synced), ort.InferenceSession("model.onnx")
    x = noise(3, 32)
    assert (
        models.relative_error(session.run(["y"], {"x": x})[0], plain.run(["y"], {"x": x})[0]) < 5e-3
    )
    assert described(session.get_inputs()) == described(plain.get_inputs())
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat\n犬"}
    with pytest.raises(trtbuild.OutOfRangeError):
        session.run(None, {"x": noise(9, 32)})
    with pytest.raises(AttributeError, match="give its ONNX model"):
        session.io_binding()


@pytest.mark.gpu
def test_a_model_uses_its_synced_engine_and_then_a_further_one(synced, caplog):
    session = trtbuild.InferenceSession("model.onnx")
    check(session, 4)
    assert (session.engines, warnings(caplog)) == ([synced], [])
    check(session, 9)
    assert "outside the engine's profile" in warnings(caplog)[0]
    assert session.wait(300) and len(session.engines) == 2
    (calls,) = Path("cache/sessions").glob("*/*/calls.txt")
    before = calls.read_text()
    check(session, 9)
    assert calls.read_text() == before
    assert trtbuild.InferenceSession("model.onnx").engines == session.engines


@pytest.mark.gpu
def test_tensors_on_the_device_go_to_the_engine_and_to_onnx_runtime(synced):
    torch = pytest.importorskip("torch")
    session = trtbuild.InferenceSession("model.onnx", build=False)
    for rows in (4, 9):
        check(session, rows, lambda x: torch.from_numpy(x).cuda())
