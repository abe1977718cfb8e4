import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import models
from tests.conftest import ROOT

HEAVY = {"onnx", "onnx_ir", "onnxruntime", "tensorrt", "tensorrt_rtx", "cuda"}


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options)


@pytest.fixture
def checkout():
    for name in ("trtbuild", "plugins"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, f"checkout/{name}", symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", "shape_range.proto"):
        shutil.copy(ROOT / name, "checkout")
    return Path("checkout").resolve()


def main_job_works_from(requirement):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", requirement)
    env = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    where = run(sys.executable, "-c", "import trtbuild.plugins as p; print(p.__file__)", env=env)
    assert where.stdout.startswith(env["PYTHONPATH"])
    models.dense()
    models.samples({"x": models.noise(n, 32)} for n in (1, 4))
    run("site/bin/trtbuild", "collect", "model.onnx", "data", env=env)
    flags = ["--ranges", "shape_range_info.pbtxt", "--precision", "fp16", "-o", "m.engine"]
    assert "FP16" in run("site/bin/trtbuild", "build", "model.onnx", *flags, env=env).stdout


def test_the_wheel_holds_the_whole_tree_and_works(checkout):
    sources = [
        f"{prefix}/{path.relative_to(checkout / folder)}"
        for folder, prefix in (("trtbuild", "trtbuild"), ("plugins", "trtbuild/plugins"))
        for path in (checkout / folder).rglob("*")
        if path.is_file()
    ]
    run(sys.executable, "-m", "build", "--outdir", "dist", checkout)
    (wheel,) = Path("dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packed == set(sources)
    main_job_works_from(wheel)


def test_it_installs_from_a_git_url(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *command)
    main_job_works_from(f"git+{checkout.as_uri()}")


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        ("--help", set()),
        ("build --help", set()),
        ("inspect r.pbtxt", set()),
        ("sync --check", set()),
        ("collect model.onnx data", {"onnx", "onnx_ir", "onnxruntime"}),
    ],
)
def test_commands_import_only_what_they_need(arguments, allowed):
    models.dense()
    models.samples([{"x": models.noise(1, 32)}])
    Path("r.pbtxt").write_text('shape_range_info { name: "x" }')
    Path("trtbuild.toml").write_text(
        '[engines.m]\nmodel="model.onnx"\ndata="data"\noutput="m.engine"'
    )
    if "sync" in arguments:
        run(sys.executable, "-m", "trtbuild", "sync")
    trace = run(sys.executable, "-X", "importtime", "-m", "trtbuild", *arguments.split()).stderr
    assert {line.split("|")[-1].strip() for line in trace.splitlines()} & HEAVY == allowed
