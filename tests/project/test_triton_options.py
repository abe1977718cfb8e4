"""Warm-up, dynamic batching and plugin libraries in an export."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from tests.project.test_exports import config
from trtbuild.artifact.storage import read_engine, write_engine

EXPORT = "export triton m.engine -o repo"


@pytest.fixture
def engine(own_folder):
    shapes = [(2, 8)] * 4 + [(1, 3)] * 3 + [(5, 4)] * 2 + [(6, 9)]
    trtbuild.collect(models.relu(), [noise(*shape) for shape in shapes], "r.pbtxt")
    trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt")


def change(**fields):
    manifest, contents = read_engine(Path("m.engine"))
    write_engine(Path("m.engine"), replace(manifest, **fields), contents)


def test_warm_up_and_dynamic_batching(cli, engine):
    def samples():
        return [(s.batch_size, *s.inputs["x"].dims) for s in config()[0].model_warmup]

    cli(f"{EXPORT} --warmup 3 --dynamic-batching --max-queue-delay 250")
    assert samples() == [(2, 8), (1, 3), (5, 4)]
    assert config()[0].dynamic_batching.max_queue_delay_microseconds == 250

    trtbuild.collect("model.onnx", [noise(9, 9), noise(9, 9), noise(3, 3)], "later.pbtxt")
    cli(f"{EXPORT} --warmup 1 --ranges later.pbtxt")
    assert samples() == [(2, 8), (3, 3)]  # The commonest is outside the profile.

    before = Path("repo/m/config.pbtxt").read_text()
    os.remove("r.pbtxt")
    for flags, words in (
        ("--warmup 1", "give it with --ranges"),
        ("--ranges later.pbtxt", "a setting of --warmup"),
        ("--max-queue-delay 0", "a setting of --dynamic-batching"),
        ("--plugin-library model.onnx", "those are: none"),
    ):
        assert words in cli(f"{EXPORT} {flags}", status=2).stderr
    change(batched=False, unbatched_because="y mixes its rows", sources={})
    assert "y mixes its rows" in cli(f"{EXPORT} --dynamic-batching", status=2).stderr
    assert Path("repo/m/config.pbtxt").read_text() == before
    assert "only each profile's opt" in cli(f"{EXPORT} --warmup 3").stderr
    assert samples() == [(1, 2, 8)]


def test_a_shape_tensor_warms_up_with_its_values(cli):
    model = models.save("(float[1] x, int64[2] size) => (float[H,W] y) { y = Expand(x, size) }")
    trtbuild.build(model, "m.engine", data=[{"x": noise(1), "size": [2, 3]}], check=False)
    cli(f"{EXPORT} --warmup 1")
    (sample,) = config()[0].model_warmup
    file = Path("repo/m/warmup", sample.inputs["size"].input_data_file)
    assert np.fromfile(file, np.int64).tolist() == [2, 3]
    cli(EXPORT)
    assert sorted(os.listdir("repo/m")) == ["1", "config.pbtxt"]


def test_your_own_libraries_are_copied_and_their_names_stay_text(cli, engine):
    odd = Path("lib $(x);\n#.so")
    odd.write_text("code")
    change(options={"plugin_libraries": [odd.name]})
    assert "would not load" in cli(f"{EXPORT} --python", status=2).stderr
    said = cli("export triton m.engine -o", "my repo", "--plugin-library", odd).stderr
    flag = shlex.split(said.partition("start Triton with ")[2])[0]
    assert Path(flag.removeprefix("--backend-config=tensorrt,plugins=")).read_text() == "code"
    assert (
        "semicolon" in cli("export triton m.engine -o a;b --plugin-library", odd, status=2).stderr
    )

    cli(f"{EXPORT} --python --plugin-library", odd)
    copy = Path("repo/m", config()[0].parameters["plugin_libraries"].string_value)
    copy.write_text("edited")
    assert "edited since" in cli(f"{EXPORT} --python --plugin-library", odd, status=2).stderr
    assert copy.read_text() == "edited"
