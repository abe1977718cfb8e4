"""Input past the limits, and seeded fuzzing of the parsers."""

import contextlib
import io
import json
import os
import random
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtbuild
from tests import models
from tests.calibration.test_sources import LOGS
from tests.conftest import ROOT
from tests.models import noise
from tests.project.test_sync import ONE
from trtbuild.artifact.storage import read_engine
from trtbuild.calibration.sources import Samples
from trtbuild.model.load import load_model
from trtbuild.project import trtexec
from trtbuild.project.config import read_project
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection


def header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def nested(depth):
    graph = onnx.GraphProto()
    inner = graph
    for _ in range(depth):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
        inner.name = "branch"
    field = graph.SerializeToString()
    return (
        onnx.ModelProto(ir_version=10, opset_import=[{"version": 17}]).SerializeToString()
        + b":"
        + varint(len(field))
        + field
    )


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def test_input_past_the_limits_is_refused_under_a_memory_cap():
    models.convnet()
    Path("huge.npy").write_bytes(header((10**6, 10**6)))
    Path("short.npy").write_bytes(header((30_000, 30_000)))
    Path("rank.npy").write_bytes(header((1,) * 60) + bytes(4))
    np.save("pickled.npy", np.array([{}], object))
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("x.npy", header((30_000, 30_000)))
    Image.new("1", (13_000, 13_000)).save("vast.png")
    Path("log.csv").write_text("x\n1x3x30000x30000\n")
    Path("deep.jsonl").write_text("[" * 100_000)
    with open("long.csv", "wb") as file:
        file.truncate(300 << 20)
    Path("deep.onnx").write_bytes(nested(20))
    Path("deeper.onnx").write_bytes(nested(60))
    expected = {
        "huge.npy": "elements", "short.npy": "truncated", "rank.npy": "axes", "pickled.npy": "pickled",
        "claims.npz": "truncated", "vast.png": "pixels", "log.csv": "4 GiB", "deep.jsonl": "line 1",
        "long.csv": "256 MiB", "deep.onnx": "16 deep", "deeper.onnx": "16 deep",
    }  # fmt: skip
    for name, words in expected.items():
        arguments = [name, "log.csv"] if name.endswith(".onnx") else ["model.onnx", name]
        done = subprocess.run(
            [sys.executable, "-m", "trtbuild", "collect", *arguments],
            capture_output=True,
            text=True,
            timeout=60,
            env=os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        )
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def mutants(seed, count=400):
    chance = random.Random(0)
    pieces = [
        *(bytes([c]) for c in b"\0\xff\"'[]{}(),;:x-9\n#=\\"),
        b"9" * 25,
        b"null",
        b"1e999",
        b"[]",
    ]
    for _ in range(count):
        data = bytearray(seed)
        for _ in range(chance.randint(1, 3)):
            at, other = chance.randrange(len(data) + 1), chance.randrange(len(seed))
            data[at : at + chance.choice([0, 1, 1, 9])] = chance.choice(
                [b"", chance.choice(pieces), seed[other : other + 9]]
            )
        yield bytes(data)


def refusals(path, read):
    """How many mutants of the file are refused. Any other exception fails the test."""
    refused = 0
    for data in mutants(Path(path).read_bytes()):
        Path(path).write_bytes(data)
        refused += 1
        with contextlib.suppress(trtbuild.InputError):
            read(Path(path))
            refused -= 1
    return refused


@pytest.mark.parametrize("name", [*LOGS, "s.npz", "input_0.pb"])
def test_fuzzing_the_samples(name):
    inputs = [TensorSpec("a", "float32", ("B", "T")), TensorSpec("len", "int64", ("B",))]
    np.savez_compressed("s.npz", a=noise(1, 2), len=[1])
    onnx.save_tensor(onnx.numpy_helper.from_array(noise(1, 2)), "input_0.pb")
    if name in LOGS:
        Path(name).write_text(LOGS[name])
    assert refusals(name, lambda path: list(Samples(path, inputs[: 1 if ".pb" in name else 2])))


def test_fuzzing_the_stored_files(cli):
    trtbuild.collect(
        models.expand(), [{"x": noise(1, 3), "size": [n, 3]} for n in (2, 4)], "r.pbtxt"
    )
    for output in ("m.engine", "m.trtb"):
        trtbuild.build("model.onnx", output, ranges="r.pbtxt")
    Path("t.toml").write_text(ONE + 'headroom = 0.2\nmatrix = {target = ["sm86"]}\nmean = [0.5]')
    Path("flags").write_text(
        "--onnx=m --profile=0 --minShapes='x:0':1x3,y:[2] --memPoolSize=workspace:1G"
    )
    assert refusals("r.pbtxt.json", lambda _: Collection.read(Path("r.pbtxt")))
    Path("r.pbtxt.json").unlink()
    assert refusals("r.pbtxt", Collection.read)
    assert refusals("m.engine.json", lambda _: read_engine(Path("m.engine")))
    assert refusals("m.trtb", read_engine)
    assert refusals("t.toml", read_project)
    assert refusals("model.onnx", load_model)
    assert refusals("flags", lambda path: trtexec.parse(path.read_text("latin-1").split()))


@pytest.mark.parametrize("key", ["kind", "digest", "size", "operator", "reasons", "distributions"])
def test_a_manifest_that_lacks_something(key):
    bundle = zipfile.ZipFile(Path(__file__).parent / "release/v0_1_0/cut.trtb")
    data = json.loads(bundle.read("manifest.json"))
    for segment in data["segments"]:
        segment.pop(key, None)
    data |= {key: {"x[0]": []}} if key == "distributions" else {}
    with pytest.raises(trtbuild.InputError, match="damaged"):
        trtbuild.Manifest.from_json(json.dumps(data), "it")
