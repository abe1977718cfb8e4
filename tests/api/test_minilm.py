import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import trtbuild
from benchmarks import zoo
from tests.conftest import ROOT

pytestmark = pytest.mark.hub
EXAMPLE = ROOT / "examples" / "text_embedding"


def test_the_demo():
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([EXAMPLE / "run.sh", "demo"], check=True, env=env)
    manifest = json.loads(Path("demo/minilm.engine.json").read_text())
    ids = manifest["profiles"][0]["input_ids"]
    assert (ids["min"], ids["max"]) == ([1, 8], [8, 128])
    assert Path("demo/minilm.engine").stat().st_size < 0.6 * zoo.minilm().stat().st_size


@pytest.mark.parametrize(("precision", "cosine"), [("fp16", 0.9999), ("bf16", 0.998)])
def test_the_narrow_graph_keeps_its_answers(precision, cosine):
    from examples.text_embedding.samples import load_data

    feeds = list(load_data())[::6]
    trtbuild.build(zoo.minilm(), "m.engine", data=feeds, precision=precision, save_onnx="m.onnx")
    result = trtbuild.verify("m.onnx", feeds, model=zoo.minilm())
    assert result.passed
    assert min(case.outputs["last_hidden_state"].cosine for case in result.cases) > cosine


def test_a_sequence_longer_than_the_position_table(cli):
    flags = "--min-shapes input_ids:1x1 --opt-shapes input_ids:8x32 --max-shapes input_ids:128x1024"
    error = cli(f"build -o m.engine {flags}", zoo.minilm(), status=2).stderr
    assert "/embeddings/Add" in error
    assert "axis 1 of input_ids works up to 512" in error
