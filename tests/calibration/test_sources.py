"""Data as users have it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import trtbuild
from tests import models
from tests.cut_models import CASES
from tests.models import noise
from trtbuild import ImageOptions, Images
from trtbuild.calibration.sources import Samples
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection


@pytest.fixture
def photos():
    folder = Path("my 照片")
    folder.mkdir()
    Image.new("RGB", (40, 20), (255, 0, 51)).save(folder / "1.PNG")
    Image.new("L", (30, 30), 102).save(folder / "2.webp", lossless=True)
    Image.new("RGBA", (9, 17), (0, 0, 0, 0)).save(folder / "3.png")
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (50, 10)).save(folder / "4.JPEG", exif=exif)
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(folder / "10.png")
    for stray in (".DS_Store", "._1.PNG", "Thumbs.db", "notes.txt"):
        (folder / stray).write_bytes(b"\0")
    return folder


def read(folder, dims, dtype="float32", **options):
    data = Images(folder, ImageOptions(**options))
    return [sample.feed["x"] for sample in Samples(data, [TensorSpec("x", dtype, dims)])]


def test_pictures_are_read_as_a_viewer_shows_them(photos):
    found = read(photos, ("N", 3, "H", "W"))
    assert [x.shape[2:] for x in found] == [(20, 40), (30, 30), (17, 9), (50, 10), (4, 4)]
    corners = [x[0, :, 0, 0] for x in found]
    np.testing.assert_allclose(
        corners, [[1, 0, 0.2], [0.4] * 3, [1] * 3, [0] * 3, [128 / 255] * 3], atol=1e-6
    )


@pytest.mark.parametrize(
    ("dims", "options", "first", "samples"),
    [
        (("N", "H", "W", 3), {}, (1, 20, 40, 3), 5),
        ((3, "H", "W"), {"resize": "10"}, (3, 10, 20), 5),
        (("N", 1, 48, "W"), {}, (1, 1, 48, 96), 5),
        ((2, 3, 8, 8), {}, (2, 3, 8, 8), 3),
        (("N", 3, "H", "W"), {"resize": "max:20", "pad_to_multiple": 16}, (1, 3, 16, 32), 5),
        (("N", 3, "H", "W"), {"images_per_sample": 4}, (4, 3, 50, 40), 2),
    ],
)
def test_the_layout_comes_from_the_model(photos, dims, options, first, samples):
    found = read(photos, dims, **options)
    assert (found[0].shape, len(found)) == (first, samples)


def test_normalisation(photos):
    first = read(photos, ("H", "W", 3), mean=(0.2, 0, 0.5), std=(2,), bgr=True)[0]
    np.testing.assert_allclose(first[0, 0], [0, 0, 0.25], atol=1e-6)
    assert read(photos, ("H", "W", 3), "uint8")[0][0, 0].tolist() == [255, 0, 51]


def test_pictures_from_the_command_line(photos, cli):
    models.convnet()
    flags = "--resize 16x24 --mean 0.5 --std 0.2,0.2,0.3 --images-per-sample 2"
    assert "2x3x16x24" in cli(f"collect model.onnx {flags}", photos).stdout
    cli(f"ranges covers shape_range_info.pbtxt {flags}", photos)
    cli("ranges covers shape_range_info.pbtxt", photos, status=1)
    cli(f"build model.onnx -o m.engine {flags} --data", photos)
    (photos / "5.jpg").write_bytes((photos / "4.JPEG").read_bytes()[:90])
    assert (
        "5.jpg is not a readable picture"
        in cli(f"collect model.onnx {flags}", photos, status=2).stderr
    )


def test_onnxs_test_data_sets():
    for number, rows in enumerate((2, 5)):
        Path(folder := f"sets/test_data_set_{number}").mkdir(parents=True)
        for name, array in {
            "input_0": noise(rows, 7),
            "input_1": np.arange(rows),
            "output_0": noise(1),
        }.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array), f"{folder}/{name}.pb")
    for data in ("sets", "sets/test_data_set_*"):
        assert trtbuild.collect(models.lengths(), data).ranges["len"].max == (5,)


LOGS = {
    "plain.csv": "a,len,count\n1x8,1,3\n4x32,4,1\n",
    "excel.csv": "\ufeffTraffic, in May\r\n\r\n A ;LEN;Count\r\n1×8;1;3\r\n;;\r\n# a note\r\n4 X 32;4;\r\n",
    "tabs.TSV": "count\ta\twhen\n3\t[1, 8]\tnoon\n1\t(4,32)\tnight\n",
    "brackets.csv": 'a,count\n[1, 8],2\na,count\n"(1,8)",1.0\n(4,32),1\n',
    "lines.jsonl": '{"a": [1, 8], "count": 3}\n\n// a note\n{"A": "4x32", "len": [4]}\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", LOGS)
def test_shape_logs_as_people_save_them(name, encoding):
    Path(name).write_text(
        LOGS[name].lstrip("\ufeff" * (encoding == "utf-16")), encoding, newline=""
    )
    found = trtbuild.collect(models.lengths(), name)
    assert found.statistics.counts() == {
        Point({"a": (1, 8), "len": (1,)}): 3,
        Point({"a": (4, 32), "len": (4,)}): 1,
    }
    assert (found.ranges["y"].opt, found.ranges["y"].max) == ((1, 8), (4, 32))
    assert (found.statistics.magnitudes, found.statistics.measured_samples) == ({}, 0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,count\n1,8,3\n", "line 2 has more cells"),
        ('a,count\n\n1x8,"1,000"\n', "line 3: the count '1,000' is ambiguous"),
        ("a\n1x8\n1xx8\n", "line 3: '1xx8' is not a shape"),
        ("a,len\n1x8,2\n", "line 2: the row, at min: the axes named 'B' disagree"),
        ("a,A\n1x8,1x9\n", "two columns"),
        ("lenn\n1\n", "did you mean 'len'"),
        ("a\n99999x99999\n", "limit"),
    ],
)
def test_a_bad_log_is_refused_with_its_line(cli, text, words):
    Path("log.csv").write_text(text)
    assert words in cli("collect", models.lengths(), "log.csv", status=2).stderr


def test_made_up_data_gives_no_range_that_depends_on_data(caplog):
    Path("log.csv").write_text("x\n9x8\n50x8\n")
    found = trtbuild.collect(CASES["a filter"].save(), "log.csv", "r.pbtxt")
    assert set(found.ranges) == {"x", "c", "p"}
    trtbuild.build("model.onnx", "m.trtb", ranges="r.pbtxt", precision="fp16")
    assert "no magnitudes were collected" in caplog.text
    mixed = trtbuild.collect("model.onnx", ["log.csv", noise(9, 8)])
    assert ("y" in mixed.ranges, mixed.statistics.measured_samples) == (True, 1)


def test_a_range_file_in_protobufs_list_syntax():
    text = '# mine\nshape_range_info: [{name: "x" min_shape: [1, 8] max_shape: [4, 9] opt_shape: [2, 8]}]'
    Path("r.pbtxt").write_text(text, "utf-8-sig")
    assert Collection.read(Path("r.pbtxt")).ranges["x"].max == (4, 9)
