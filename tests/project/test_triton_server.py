"""Exports, served by a real Triton. With no GPU, the model's ONNX file takes the engine's place."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.conftest import ROOT
from tests.models import noise
from trtbuild.project.triton import export_triton

SITE = ROOT / "build" / "triton"
SERVER = SITE / "pytriton" / "tritonserver"
MODELS = {
    "scalars": ("(float[4] x, float by) => (float y) { m = Mul(x, by)  y = ReduceSum<keepdims=0>(m) }", [{"x": noise(4), "by": 2.0}]),
    "bf16": ("(bfloat16[N,2] x) => (bfloat16[N,2] y) { y = Add(x, x) }", [noise(1, 2), noise(4, 2)]),
    "rows": ("(float[N] x) => (float[N] y) { y = Neg(x) }", [noise(1), noise(4)]),
    # Each row of `seen` is the size of the batch that it ran in.
    "joined": ("(float[N,4] x) => (float[N,4] y, int64[N] seen) { y = Softmax(x)  rows = Shape<end=1>(x)  seen = Expand(rows, rows) }", [noise(1, 4), noise(6, 4)]),
}  # fmt: skip
JOINING = {"assume_batch": True, "dynamic_batching": True, "max_queue_delay": 300_000}


def export(name, text, feeds):
    path = models.save(text, f"{name}.onnx")
    trtbuild.collect(path, feeds, f"{name}.pbtxt")
    trtbuild.build(path, f"{name}.engine", ranges=f"{name}.pbtxt")
    options = {"python": name != "scalars", "warmup": 2} | (JOINING if name == "joined" else {})
    folder = export_triton(Path(f"{name}.engine"), Path("repo"), **options)
    shutil.copy(path, folder / "1" / "engine.onnx")
    for file, old, new in (("config.pbtxt", "KIND_GPU", "KIND_CPU"), ("1/model.py", "engine.plan", "engine.onnx")):  # fmt: skip
        (folder / file).write_text((folder / file).read_text().replace(old, new))


@pytest.fixture
def ports():
    stub = SERVER / "python_backend_stubs" / "{}.{}".format(*sys.version_info)
    if not stub.is_dir():
        pytest.skip("no Triton server; `make test` installs one")
    shutil.copytree(SERVER / "backends", "backends")
    shutil.copytree(stub, "backends/python", dirs_exist_ok=True)
    for name, case in MODELS.items():
        export(name, *case)
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, grpc = a.getsockname()[1], b.getsockname()[1]
    venv.create("python", symlinks=True)  # The back end finds its packages through PATH alone.
    packages = [SITE, ROOT, sysconfig.get_path("purelib")]
    (next(Path("python/lib").glob("*/site-packages")) / "ours.pth").write_text(
        "\n".join(map(str, packages))
    )
    libraries = [sysconfig.get_config_var("LIBDIR"), SITE / "nvidia_pytriton.libs"]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": os.pathsep.join([os.path.abspath("python/bin"), os.environ["PATH"]]),
    }
    flags = f"--http-address=127.0.0.1 --http-port={port} --allow-metrics=false"
    flags += f" --grpc-address=127.0.0.1 --grpc-port={grpc}"
    folders = [f"--model-repository={Path('repo').resolve()}", f"--backend-directory={Path('backends').resolve()}"]  # fmt: skip
    with subprocess.Popen([SERVER / "bin" / "tritonserver", *flags.split(), *folders], env=environment) as server:  # fmt: skip
        try:
            while True:
                assert server.poll() is None, "the server refuses a model"
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield port, grpc
        finally:
            server.terminate()


def ask(url, request=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, request and json.dumps(request).encode()) as reply:
        return json.load(reply)


def infer(url, model, **arrays):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": np.shape(x), "data": np.ravel(x).tolist()}
        for name, x in arrays.items()
    ]
    (output,) = ask(f"{url}/{model}/infer", {"inputs": inputs})["outputs"]
    return np.reshape(output["data"], output["shape"]).tolist()


def requests_are_joined(port):
    """With NVIDIA's client. Three requests that come together fill the largest batch."""
    grpc = pytest.importorskip("tritonclient.grpc")
    client = grpc.InferenceServerClient(f"127.0.0.1:{port}", channel_args=[("grpc.enable_http_proxy", 0)])  # fmt: skip

    def request(x):
        (given := grpc.InferInput("x", x.shape, "FP32")).set_data_from_numpy(x)
        result = client.infer("joined", [given])
        return result.as_numpy("y"), result.as_numpy("seen").ravel().tolist()

    arrays = [noise(rows, 4, seed=rows) for rows in (1, 2, 3)]
    alone = [*map(request, arrays)]
    assert [seen for _, seen in alone] == [[1], [2, 2], [3, 3, 3]]
    with client, ThreadPoolExecutor(3) as pool:
        tries = ([*pool.map(request, arrays)] for _ in range(10))  # A busy machine may be late.
        together = next(found for found in tries if {n for _, seen in found for n in seen} == {6})
    for x, (y, _), (expected, _) in zip(arrays, together, alone, strict=True):
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)


def test_scalars_bf16_and_batches_are_served_after_a_warm_up(ports):
    url = f"http://127.0.0.1:{ports[0]}/v2/models"
    for name in MODELS:  # The server is up only if each sample ran.
        assert ask(f"{url}/{name}/config")["model_warmup"]
    requests_are_joined(ports[1])
    assert infer(url, "scalars", x=[1.0, 2, 3, 4], by=[0.5]) == [5]
    assert infer(url, "bf16", x=[[1.5, 2], [3, 4]]) == [[3, 4], [6, 8]]
    assert infer(url, "rows", x=[[1.0], [2]]) == [[-1], [-2]]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        infer(url, "bf16", x=[[3.4e38, 0]])
    assert "cannot be converted" in refusal.value.read().decode()
