from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.shapes.ranges import Range

RANGES = Path("shape_range_info.pbtxt")
sizes = st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=8)


def doubling():
    return models.save("(float[N,T] x) => (float[A,B] y) { r = Relu(x)  y = Concat<axis=1>(r, x) }")


def nonzero():
    return models.save("(float[N] x) => (int64[1,K] y) { r = Relu(x)  y = NonZero(r) }")


def test_every_tensor_is_recorded(cli):
    doubling()
    models.samples({"x": noise(*shape)} for shape in [(1, 9), (4, 2), (2, 3), (2, 3)])
    assert "from 4 samples of 3 distinct shapes" in cli("collect model.onnx data").stdout
    assert trtbuild.Collection.read(RANGES).ranges == {
        "x": Range((1, 2), (2, 3), (4, 9)),
        "r": Range((1, 2), (2, 3), (4, 9)),
        "y": Range((1, 4), (2, 6), (4, 18)),
    }


@given(sizes, sizes)
def test_neither_order_nor_appending_changes_the_file(first, second):
    model, feeds = doubling(), [noise(*shape) for shape in first + second]
    whole = trtbuild.collect(model, feeds[::-1], "whole.pbtxt")
    trtbuild.collect(model, feeds[: len(first)], RANGES)
    parts = trtbuild.collect(model, feeds[len(first) :], RANGES, append=True)
    assert RANGES.read_bytes() == Path("whole.pbtxt").read_bytes()
    assert parts.statistics.histogram == whole.statistics.histogram
    assert whole.ranges["x"].opt in first + second


def test_every_source_gives_the_same_ranges(cli):
    doubling()
    arrays = [noise(1, 2), noise(3, 4)]
    models.samples(({"x": array} for array in arrays), "zipped")
    Path("plain/deeper").mkdir(parents=True)
    np.save("plain/a.npy", arrays[0])
    np.save("plain/deeper/b.npy", arrays[1])
    Path("plain/.DS_Store").write_text("junk")
    Path("helper.py").write_text("SHAPES = [(1, 2), (3, 4)]")
    Path("loader.py").write_text(
        "import numpy, helper\nprint('chatter')\n"
        "def load_data():\n    for s in helper.SHAPES: yield {'x': numpy.ones(s)}\n"
        "other = load_data"
    )
    texts = set()
    for data in ["zipped", "zipped/*.npz", "plain", "loader.py", "loader.py:other"]:
        assert "chatter" not in cli("collect model.onnx", data).stdout
        texts.add(RANGES.read_text())
    assert len(texts) == 1


def test_a_shape_tensors_values_are_collected():
    feeds = [{"x": noise(1, 3), "size": np.array([n, 3])} for n in (2, 5, 5, 9)]
    ranges = trtbuild.collect(models.expand(), feeds).ranges
    assert ranges["size"] == Range.exactly((2,), Range((2, 3), (5, 3), (9, 3)))
    assert ranges["y"] == Range((2, 3), (5, 3), (9, 3))


def test_shapes_that_depend_on_data_run_every_sample():
    feeds = [np.float32([1] * k + [0] * (5 - k)) for k in (2, 0, 5, 3)]
    forward = trtbuild.collect(nonzero(), feeds, magnitude_samples=0)
    assert (forward.ranges["y"].min, forward.ranges["y"].max) == ((1, 0), (1, 5))
    assert forward.ranges == trtbuild.collect(nonzero(), feeds[::-1]).ranges


def test_magnitudes_come_from_a_bounded_even_subset():
    feeds = [np.full((1, 1), -n, np.float32) for n in range(1000)]
    some = trtbuild.collect(doubling(), iter(feeds), magnitude_samples=16).statistics
    assert some.samples == 1000
    assert 8 <= some.measured_samples <= 17
    assert 900 < some.magnitudes["y"] < 999
    assert some.magnitudes["r"] == 0
    every = trtbuild.collect(doubling(), feeds, magnitude_samples=None).statistics
    assert (every.measured_samples, every.magnitudes["y"]) == (1000, 999)


def test_an_infinite_magnitude_is_stored():
    trtbuild.collect(doubling(), np.float32([[np.inf]]), RANGES)
    assert trtbuild.Collection.read(RANGES).statistics.magnitudes["y"] == np.inf


def test_types_are_converted_when_nothing_is_lost():
    feed = {"a": np.ones((2, 3), np.float64) / 3, "len": np.int32([1, 2])}
    assert trtbuild.collect(models.lengths(), feed).ranges["y"].max == (2, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"len": np.array([1.5, 2])}, "1.5 would become 1"),
        ({"len": np.uint64([2**63, 2])}, "cannot be converted"),
        ({"a": np.full((2, 3), 1e300)}, "would become inf"),
        ({"a": np.ones(3)}, "it has 1 axes"),
        ({"a": np.array([["text"]])}, "not real numbers"),
        ({"a": np.array([[None]])}, "pickled"),
        ({"lens": np.ones(2)}, "did you mean 'len'?"),
        ({"len": np.ones(5, int)}, "does not run on data/1.npz"),
    ],
)
def test_a_bad_sample_is_refused_and_the_old_file_stays(cli, change, words):
    models.lengths()
    good = {"a": noise(2, 3), "len": np.array([1, 2])}
    cli("collect model.onnx", models.samples([good]))
    before = RANGES.read_bytes(), Path(f"{RANGES}.json").read_bytes()
    models.samples([good, good | change])
    assert words in cli("collect model.onnx data", status=2).stderr
    assert (RANGES.read_bytes(), Path(f"{RANGES}.json").read_bytes()) == before


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("absent", "no such data"),
        ("empty", "holds no samples"),
        ("cut.npz", "not a readable NumPy file"),
        ("bad.py", "failed at line 2\n  ZeroDivisionError"),
        ("bad.py:load_dat", "did you mean 'load_data'?"),
        ("bad.py:nothing", "holds no samples"),
    ],
)
def test_bad_sources(cli, data, words):
    doubling()
    Path("empty").mkdir()
    Path("cut.npz").write_bytes(b"PK\3\4cut")
    Path("bad.py").write_text("def load_data():\n    yield 1 / 0\ndef nothing(): return []")
    assert words in cli("collect model.onnx", data, status=2).stderr


def test_appending_to_another_models_ranges_is_refused():
    trtbuild.collect(doubling(), noise(1, 1), RANGES)
    with pytest.raises(trtbuild.InputError, match="another model"):
        trtbuild.collect(models.relu(), noise(1, 1), RANGES, append=True)
