"""Data as people keep it: behind links, among other files, and in every kind of picture."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests import models
from tests.models import noise


def pictures(*names):
    Path("shots").mkdir()
    for number, name in enumerate(names):
        Image.new("RGB", (10 + number, 10)).save(f"shots/{name}")
    return models.save("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")


def test_links_are_followed_once_and_what_is_skipped_is_counted(caplog):
    models.samples([{"x": noise(2, 32)}])
    models.samples([{"x": noise(9, 32)}], "elsewhere")
    for name, target in {"more": "../elsewhere", "loop": ".", "gone.npz": "nowhere"}.items():
        Path("data", name).symlink_to(target)
    for name in ("a.txt", "b.wav", ".hidden.npz", "c.png"):
        Path("data", name).touch()
    found = trtbuild.collect(models.dense(), "data")
    assert (found.ranges["x"].max, found.statistics.samples) == ((9, 32), 2)
    assert sorted(message.partition(":")[0] for message in caplog.messages) == [
        "skipped 1 file, data/.hidden.npz",
        "skipped 1 file, data/c.png",
        "skipped 1 file, data/gone.npz",
        "skipped 2 files, such as data/a.txt",
    ]


def test_a_glob_that_the_shell_expanded_batches_as_a_quoted_one(cli):
    pictures("a.png", "b.png", "c.png", "d.png")
    cli("collect model.onnx --images-per-sample 2 -o a.pbtxt shots/*.png")
    cli("collect model.onnx --images-per-sample 2 -o b.pbtxt", *sorted(Path("shots").iterdir()))
    assert Path("a.pbtxt.json").read_text() == Path("b.pbtxt.json").read_text()


def test_every_picture_that_pillow_decodes_is_read():
    found = trtbuild.collect(
        pictures("a.png", "b.JFIF", "c.tif", "d.gif", "e.ppm", "f.tga"), "shots"
    )
    assert (found.statistics.samples, found.ranges["x"].max) == (6, (1, 3, 10, 15))
    Image.new("F", (4, 4), 0.5).save("depth.tif")
    with pytest.raises(trtbuild.InputError, match="holds floats"):
        trtbuild.collect("model.onnx", "depth.tif")


def test_unnamed_arrays_go_to_the_inputs_in_order(caplog):
    np.savez("one.npz", noise(3, 32))
    assert trtbuild.collect(models.dense(), "one.npz").ranges["x"].max == (3, 32)
    assert not caplog.text
    np.savez("two.npz", noise(2, 7), [1, 2])
    assert trtbuild.collect(models.lengths(), "two.npz").ranges["a"].max == (2, 7)
    assert "so they are a, len" in caplog.text
