"""Python 3.10, CUDA 12 and aarch64."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import models
from tests.conftest import ROOT
from tests.test_packaging import checkout, run  # noqa: F401
from trtbuild.api.doctor import cuda_conflicts
from trtbuild.artifact import backends
from trtbuild.backend.children import python_command
from trtbuild.errors import MachineError
from trtbuild.project.config import tomllib


def requirements(*extras, machine="x86_64", python="3.12"):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(r for e in extras for r in project["optional-dependencies"][e])]  # fmt: skip
    where = {"platform_machine": machine, "python_version": python, "sys_platform": "linux"}
    return [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(where)]


@pytest.mark.parametrize(
    ("extras", "pins"),
    [
        (["cu12"], {"cuda-toolkit": "12.1.1"}),  # PyTorch 2.4
        (["cu12"], {"cuda-toolkit": "12.8.1", "cuda-bindings": "12.9.4"}),  # 2.10
        ([], {"cuda-toolkit": "13.0.3", "cuda-bindings": "13.0.3"}),  # 2.14
        ([], {"cuda-toolkit": "13.5.1"}),
    ],
)
def test_what_pytorch_pins_is_allowed(extras, pins):
    ours = [r for r in requirements("cutlass", *extras) if r.name in pins]
    assert {r.name for r in ours} == {*pins}
    assert all(pins[r.name] in r.specifier for r in ours)


def test_a_jetson_is_asked_only_for_what_it_can_have():
    ours = {r.name: r for r in requirements(machine="aarch64", python="3.10")}
    assert not [name for name in ours if "tensorrt" in name]
    assert "1.23.2" in ours["onnxruntime"].specifier


def test_on_arm_the_hint_is_the_systems_tensorrt(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(backends, "installed", lambda name: None)
    with pytest.raises(MachineError, match=r"(?s)^tensorrt is not.*--system-site-packages"):
        backends.choose("auto", None)


def test_doctor_tells_cuda_13_on_a_driver_for_12():
    versions = {"cuda-bindings": "12.9.4", "NVRTC": "13.0"}
    (finding,) = cuda_conflicts(versions, (12, 6))
    assert finding.text.startswith("NVRTC 13.0 needs a driver for CUDA 13")
    assert not cuda_conflicts(versions, (13, 0)) + cuda_conflicts(versions, None)


def test_a_child_imports_nothing_from_the_working_folder():
    for name in ("runpy.py", "argparse.py"):
        Path(name).write_text("raise SystemExit(9)")
    done = subprocess.run(python_command("json.tool", "--compact"), input=b"[1, 2]", capture_output=True)  # fmt: skip
    assert (done.returncode, done.stdout) == (0, b"[1,2]\n")


@pytest.mark.full
def test_it_installs_and_builds_with_python_3_10_and_cuda_12(checkout):  # noqa: F811
    found = [*Path.home().glob(".pyenv/versions/3.10*/bin/python"), shutil.which("python3.10")]
    if not found[0]:
        pytest.skip("no Python 3.10")
    run(found[0], "-m", "venv", "old")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run("old/bin/pip", "install", f"{checkout}[cu12]", env=env)
    versions = json.loads(run("old/bin/trtbuild", "doctor", "--json", env=env).stdout)["versions"]
    assert [versions[name][:3] for name in ("python", "cuda-bindings", "NVRTC")] == ["3.1", "12.", "12."]  # fmt: skip
    models.dense()
    models.samples({"x": models.noise(n, 32)} for n in (1, 4))
    flags = ["--data", "data", "--precision", "fp16", "-o", "m.engine"]
    assert "FP16" in run("old/bin/trtbuild", "build", "model.onnx", *flags, env=env).stdout
