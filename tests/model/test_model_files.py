import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from trtbuild.model.load import load_model

SHAPES = "--min-shapes x:1x32 --opt-shapes x:2x32 --max-shapes x:4x32"


def with_external_data(path="weights/model.onnx"):
    models.dense(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return Path(path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (lambda data: b"<!DOCTYPE html><p>404", "web page"),
        (lambda data: b"PK\3\4" + data, "PyTorch checkpoint"),
        (lambda data: b"some notes", "not an ONNX model"),
    ],
)
@pytest.mark.parametrize("command", ["inspect", "build -o m.engine"])
def test_a_broken_model_file_is_named_for_what_it_is(cli, damage, words, command):
    path = models.dense()
    path.write_bytes(damage(path.read_bytes()))
    assert words in cli(command, path, status=2).stderr


def test_a_model_cut_anywhere_is_refused():
    path = models.lengths()
    data = path.read_bytes()
    for size in range(len(data) - 30):
        path.write_bytes(data[:size])
        with pytest.raises(trtbuild.InputError):
            load_model(path)


def test_a_value_that_nothing_makes(cli):
    models.save("(float[2] x) => (float[2] y) { y = Add(x, ghost) }")
    assert "reads 'ghost'" in cli("inspect model.onnx", status=2).stderr


def test_external_weights_from_another_folder(cli):
    path = with_external_data()
    x = models.noise(2, 32)
    expected = trtbuild.load(models.dense("inline.onnx")).run(x)["y"]
    cli(f"build {path} {SHAPES} -o out/m.engine --save-onnx out/m.onnx")
    np.testing.assert_allclose(trtbuild.load("out/m.onnx").run(x)["y"], expected, rtol=1e-6)
    sources = json.loads(Path("out/m.engine.json").read_text())["sources"]
    assert sources == {"model": "../weights/model.onnx"}


def test_the_digest_covers_external_weights():
    path = with_external_data()
    before, data = load_model(path).digest, bytearray(Path("weights/w.bin").read_bytes())
    data[5] ^= 1
    Path("weights/w.bin").write_bytes(data)
    assert load_model(path).digest != before


def test_external_weights_missing_or_cut(cli):
    path = with_external_data()
    os.truncate("weights/w.bin", 100)
    assert "w.bin is truncated" in cli("inspect", path, status=2).stderr
    os.remove("weights/w.bin")
    assert "is missing" in cli("inspect", path, status=2).stderr


def test_external_weights_outside_the_folder(cli):
    path = with_external_data()
    os.rename("weights/w.bin", "w.bin")
    os.symlink("../w.bin", "weights/w.bin")
    assert "outside its own folder" in cli("inspect", path, status=2).stderr


def test_a_hubs_cache_of_links():
    with_external_data("blobs/model.onnx")
    os.mkdir("snapshot")
    for blob, name in (("aa", "model.onnx"), ("bb", "w.bin")):
        os.rename(f"blobs/{name}", f"blobs/{blob}")
        os.symlink(f"../blobs/{blob}", f"snapshot/{name}")
    assert trtbuild.collect("snapshot/model.onnx", models.noise(3, 32)).ranges["y"].max == (3, 16)


def test_anonymous_axes_are_not_tied_together():
    path = models.relu()
    proto = onnx.load(path)
    for dim in proto.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    onnx.save(proto, path)
    manifest = trtbuild.build(
        path, "m.engine", min_shapes="x:1x2", opt_shapes="x:2x3", max_shapes="x:3x9"
    )
    assert manifest.inputs[0].shape == ("x[0]", "x[1]")
