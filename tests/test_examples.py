"""The commands of the examples and of the README. The text embedding one is in test_minilm.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtbuild
from benchmarks import detectors, zoo
from tests import models
from tests.conftest import ROOT, has_gpu
from tests.models import noise

EXAMPLES = ROOT / "examples"


def shell(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run(command, check=True, env=env, stdout=subprocess.PIPE, text=True).stdout


def test_the_readme():
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    commands = [
        line for _, text in blocks for line in text.splitlines() if line.startswith("trtbuild ")
    ]
    models.dense()
    models.samples(({"x": noise(n, 32)} for n in (1, 4, 4)), "samples")
    Path("app.py").write_text(
        "import numpy, onnxruntime as ort\n"
        "ort.InferenceSession('model.onnx').run(None, {**numpy.load('samples/0.npz')})"
    )
    for command in commands:
        if has_gpu() or command.split()[1] not in ("verify", "run", "bench"):
            shell("sh", "-c", command)
    assert Path("model.trtb").exists() and Path("engines/model.trtb").exists()
    (code,) = (text for kind, text in blocks if kind == "python")
    names = {"x": noise(2, 32)}
    exec(code if has_gpu() else code.replace("model.trtb", "model.onnx"), names)
    assert names["outputs"]["y"].shape == (2, 16)


def test_the_docs_name_only_what_exists():
    from trtbuild.cli.main import main

    commands = [*main.commands.values()]
    commands += [inner for group in commands for inner in getattr(group, "commands", {}).values()]
    flags = {flag for c in commands for p in c.params for flag in (*p.opts, *p.secondary_opts)}
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
            target = page.parent / link if link else page
            assert target.exists(), (page.name, link)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, (page.name, link, anchor)
        if page.stem not in ("migrating", "benchmarks", "deploying", "CONTRIBUTING"):
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text)) <= flags | {"--help"}, (
                page.name
            )


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.full)])
def test_ocr(is_real):
    model = zoo.ocr("rec") if is_real else models.convnet()
    assert "covers all 5,227 samples" in shell(EXAMPLES / "ocr/run.sh", model, "out")
    assert "profile 1: min" in Path("out/report.html").read_text()


@pytest.mark.full
def test_the_detector():
    pytest.importorskip("torch")
    Path("photos").mkdir()
    for name, size in (("a.png", (120, 160)), ("b.JPG", (150, 100))):
        Image.fromarray(np.uint8(255 * detectors.image(*size)).transpose(1, 2, 0)).save(
            f"photos/{name}"
        )
    Path("out").mkdir()
    shutil.copy(detectors.exported("maskrcnn", True, **detectors.SMALL), "out/maskrcnn.onnx")
    assert re.search(
        r"a.png.png: [1-9]\d* detections", shell(EXAMPLES / "detector/run.sh", "photos", "out")
    )
    assert Image.open("out/a.png.png").tobytes() != Image.open("photos/a.png").tobytes()


@pytest.mark.parametrize("workflow", ["github.yml", "gitlab.yml"])
def test_the_ci_workflows(workflow):
    trtbuild.collect(models.dense(), [noise(1, 32), noise(8, 32)], "shape_range_info.pbtxt")
    Path("traffic.csv").write_text("x\n4x32\n")
    shutil.copy(EXAMPLES / "ci/trtbuild.toml", ".")
    text = (EXAMPLES / "ci" / workflow).read_text()
    for command in re.findall(r"^[^#\n]*? (trtbuild [a-z]+ .*)$", text, re.MULTILINE):
        shell("sh", "-c", command, ENGINE="model-fp16-sm89", GITHUB_STEP_SUMMARY="summary.md")
    assert Path("build/sm89/model-fp16.engine").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_github_workflow_is_valid():
    assert shell("actionlint", EXAMPLES / "ci/github.yml") == ""


def test_the_examples_of_contributing():
    for folder in ("trtbuild", "plugins", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, folder, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", ".")
    blocks = re.findall(
        r"(?s)```(\w+)\n(?:#|//) (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text()
    )
    for kind, name, text in blocks:
        (path := Path(name)).parent.mkdir(exist_ok=True)
        if kind == "diff":
            before, added = (line[1:] for line in text.splitlines(keepends=True))
            text = path.read_text().replace(before, before + added)
        path.write_text(text)
    tests = [name for _, name, _ in blocks if name.startswith("tests/")]
    compiles = """
from tests.operators import EXAMPLES, tensors
from trtbuild.plugins.compiler import cubin
operator, arrays = EXAMPLES["Scale-0"]
assert cubin(operator.program(*tensors(operator, arrays)), 89)
"""
    here = {"PYTHONPATH": str(Path.cwd())}
    assert "2 passed" in shell(sys.executable, "-m", "pytest", "-q", *tests, **here)
    shell(sys.executable, "-c", compiles, **here)


def test_the_api_reference_is_what_the_docstrings_say():
    pytest.importorskip("griffe")
    assert shell(sys.executable, ROOT / "docs/reference.py") == (ROOT / "docs/api.md").read_text()
