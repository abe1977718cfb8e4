"""`collect --calibrate`, its file, and TensorRT's own caches."""

import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.quantised_models import mlp, rows
from trtbuild.calibration.cache import read_cache
from trtbuild.shapes.calibration import MOST_SAMPLES
from trtbuild.shapes.statistics import Collection


def settled(path):
    from trtbuild.calibration.calibrator import Calibrator
    from trtbuild.model.load import load_model
    from trtbuild.progress import silent

    stored = Collection.read(Path(path)).calibration()
    return Calibrator(load_model("model.onnx").ir).settled(stored, silent)


def assert_same(first, second):
    assert (first.kept, first.counted, first.magnitudes) == (
        second.kept,
        second.counted,
        second.magnitudes,
    )
    assert first.activations.keys() == second.activations.keys() == {"-1:x", "-1:r", "-1:t"}
    for name, seen in first.activations.items():
        np.testing.assert_array_equal(seen.counts, second.activations[name].counts)
        np.testing.assert_array_equal(seen.maxima, second.activations[name].maxima)
        np.testing.assert_allclose(seen.sums, second.activations[name].sums)


@pytest.mark.parametrize("count", [9, 300])
def test_order_shards_and_appending_change_nothing(cli, count):
    model, feeds = mlp(), rows(count)
    feeds += feeds[:3]
    trtbuild.collect(model, feeds, "whole.pbtxt", calibrate=True)
    trtbuild.collect(model, feeds[::-1], "reversed.pbtxt", calibrate=True, jobs=2)
    for n in range(3):
        trtbuild.collect(model, feeds, f"{n}.pbtxt", calibrate=True, shard=(n, 3))
        trtbuild.collect(model, feeds[n::3], "appended.pbtxt", calibrate=True, append=True)
    assert "calibrated" in cli("ranges merge 2.pbtxt 0.pbtxt 1.pbtxt -o merged.pbtxt").stdout
    whole = settled("whole.pbtxt")
    for other in ("reversed", "merged", "appended"):
        assert_same(whole, settled(f"{other}.pbtxt"))
    assert whole.samples == len(feeds)
    assert min(len(feeds) // 4, MOST_SAMPLES) - len(whole.kept) in (0, 1)  # One may come twice.


def test_the_figures_are_of_all_samples_but_the_held_out_ones():
    trtbuild.collect(mlp(), feeds := rows(20), "r.pbtxt", calibrate=True)
    done = settled("r.pbtxt")
    held_out = {kept.feed["x"].tobytes() for kept in done.kept.values()}
    x = np.concatenate([f["x"] for f in feeds if f["x"].tobytes() not in held_out])
    seen = done.activations["-1:x"]
    assert len(held_out) == 5 and seen.counts.sum() == x.size
    np.testing.assert_array_equal(seen.maxima, np.abs(x).max(0))
    np.testing.assert_allclose(seen.means, x.mean(0), atol=1e-6)


def test_memory_and_the_file_do_not_grow_with_the_samples():
    model, costs = mlp(), []
    for count in (70, 210):
        feeds = ({"x": models.noise(128, 32, seed=seed)} for seed in range(count))
        tracemalloc.start()
        trtbuild.collect(model, feeds, f"{count}", calibrate=True, magnitude_samples=0)
        costs.append((tracemalloc.get_traced_memory()[1], Path(f"{count}.calib").stat().st_size))
        tracemalloc.stop()
    assert (np.divide(costs[1], costs[0]) < 1.1).all()


def test_without_the_flag_nothing_is_added_and_an_old_calibration_goes():
    trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    assert trtbuild.collect(mlp(), rows(), "r.pbtxt").calibration is None
    assert sorted(path.name for path in Path().glob("r.*")) == ["r.pbtxt", "r.pbtxt.json"]
    assert "calibration" not in json.loads(Path("r.pbtxt.json").read_text())


def test_appending_without_the_flag_keeps_the_calibration_and_says_so(caplog):
    trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    before = Path("r.pbtxt.calib").read_bytes()
    trtbuild.collect(mlp(), rows(seed=50), "r.pbtxt", append=True)
    assert "leaves out the new samples" in caplog.text
    assert Path("r.pbtxt.calib").read_bytes() == before and settled("r.pbtxt").samples == 16


def test_a_file_of_the_users_with_that_name_is_neither_replaced_nor_deleted():
    (own := Path("r.pbtxt.calib")).write_text("mine")
    with pytest.raises(trtbuild.InputError, match="trtbuild did not write it"):
        trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    trtbuild.collect(mlp(), rows(), "r.pbtxt")
    assert own.read_text() == "mine"


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_lost_calibration_stops_only_what_needs_it(cli, fault):
    trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    file, before = Path("r.pbtxt.calib"), Path("r.pbtxt.json").read_bytes()
    file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:-9])
    cli("inspect r.pbtxt")
    with pytest.raises(trtbuild.InputError, match=fault):
        trtbuild.collect("model.onnx", rows(), "r.pbtxt", calibrate=True, append=True)
    assert Path("r.pbtxt.json").read_bytes() == before


CACHE = f"TRT-100300-EntropyCalibration2\nx: {struct.pack('>f', 0.5).hex()}\n(Unnamed Layer* 3) a:b: 3f800000\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_is_read_as_people_save_it(encoding):
    text = CACHE.replace("\n", " \r\n\r\n").replace("3f", "3F")
    Path("c").write_bytes(text.encode(encoding))
    assert read_cache(Path("c")) == {"x": 63.5, "(Unnamed Layer* 3) a:b": 127}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a calibration cache"),
        ("x 4.25\n", "not a calibration cache"),
        (CACHE + "y: 0.25", "c:4: cannot read 'y: 0.25'"),
        (CACHE + "y: 3c01", "c:4: cannot read"),
        (CACHE + "y: 7fc00000", "c:4: cannot read"),
        (CACHE + "y: bf000000", "c:4: cannot read"),
        (CACHE + "x: 3c000000", "x has two scales"),
    ],
)
def test_a_wrong_cache_is_refused_by_its_line(text, message):
    Path("c").write_text(text)
    with pytest.raises(trtbuild.InputError, match=message):
        read_cache(Path("c"))
