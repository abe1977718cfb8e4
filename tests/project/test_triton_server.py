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
}  # fmt: skip


def export(name, text, feeds):
    path = models.save(text, f"{name}.onnx")
    trtbuild.build(path, f"{name}.engine", data=feeds, no_check=True)
    folder = export_triton(Path(f"{name}.engine"), Path("repo"), python=name != "scalars")
    shutil.copy(path, folder / "1" / "engine.onnx")
    for file, old, new in (("config.pbtxt", "KIND_GPU", "KIND_CPU"), ("1/model.py", "engine.plan", "engine.onnx")):  # fmt: skip
        (folder / file).write_text((folder / file).read_text().replace(old, new))


@pytest.fixture
def url():
    stub = SERVER / "python_backend_stubs" / "{}.{}".format(*sys.version_info)
    if not stub.is_dir():
        pytest.skip("no Triton server; `make test` installs one")
    shutil.copytree(SERVER / "backends", "backends")
    shutil.copytree(stub, "backends/python", dirs_exist_ok=True)
    for name, case in MODELS.items():
        export(name, *case)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
    flags = f"--http-address=127.0.0.1 --http-port={port} --allow-grpc=false --allow-metrics=false"
    folders = [f"--model-repository={Path('repo').resolve()}", f"--backend-directory={Path('backends').resolve()}"]  # fmt: skip
    with subprocess.Popen([SERVER / "bin" / "tritonserver", *flags.split(), *folders], env=environment) as server:  # fmt: skip
        try:
            while True:
                assert server.poll() is None, "the server refuses a model"
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v2/models"
        finally:
            server.terminate()


def infer(url, model, **arrays):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": np.shape(x), "data": np.ravel(x).tolist()}
        for name, x in arrays.items()
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/{model}/infer", json.dumps({"inputs": inputs}).encode()) as reply:
        (output,) = json.load(reply)["outputs"]
    return np.reshape(output["data"], output["shape"]).tolist()


def test_scalars_bf16_and_batches_of_numbers_are_served(url):
    assert infer(url, "scalars", x=[1.0, 2, 3, 4], by=[0.5]) == [5]
    assert infer(url, "bf16", x=[[1.5, 2], [3, 4]]) == [[3, 4], [6, 8]]
    assert infer(url, "rows", x=[[1.0], [2]]) == [[-1], [-2]]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        infer(url, "bf16", x=[[3.4e38, 0]])
    assert "cannot be converted" in refusal.value.read().decode()
