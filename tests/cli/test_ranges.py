import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.calibration import run
from trtbuild.shapes.merging import merge
from trtbuild.shapes.statistics import Collection


def read(path="shape_range_info.pbtxt"):
    return Collection.read(Path(path))


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 6), min_size=3, max_size=12),
    st.permutations(range(3)),
    st.integers(0, 1),
)
def test_merged_shards_are_one_run(rows, order, first):
    feeds = [noise(n, 32, seed=seed) for seed, n in enumerate(rows)]
    whole = trtbuild.collect(models.dense(), feeds)
    shards = [trtbuild.collect("model.onnx", feeds, shard=(first + n, 3)) for n in range(3)]
    merged = merge([shards[n] for n in order])
    assert merged == merge(shards)
    assert merged.statistics == whole.statistics
    assert merged.ranges["x"] == whole.ranges["x"]
    assert {n: (r.min, r.max) for n, r in merged.ranges.items()} == {
        n: (r.min, r.max) for n, r in whole.ranges.items()
    }


def test_jobs_change_nothing():
    feeds = [noise(1 + n % 7, 32, seed=n) for n in range(40)]
    assert trtbuild.collect(models.dense(), feeds, jobs=3) == trtbuild.collect("model.onnx", feeds)


def test_merge_and_diff(cli):
    for name, rows in (("a", 2), ("b", 9)):
        trtbuild.collect(models.dense(), [noise(rows, 32)], f"{name}.pbtxt")
    cli("ranges merge a.pbtxt b.pbtxt -o c.pbtxt")
    assert "2x32 -> 9x32" in cli("ranges diff a.pbtxt c.pbtxt", status=1).stdout
    cli("ranges diff c.pbtxt c.pbtxt")
    trtbuild.collect(models.dense(seed=5), [noise(1, 32)], "other.pbtxt")
    assert "different models" in cli("ranges merge a.pbtxt other.pbtxt -o c.pbtxt", status=2).stderr
    assert read("c.pbtxt").ranges["x"].max == (9, 32)


def test_paddles_files_merge_in_any_order(paddle_files):
    for path in paddle_files.glob("*.pbtxt"):
        assert merge([read(path), read(path)]).ranges == read(path).ranges
    everything = [*map(read, sorted(paddle_files.glob("*.pbtxt")))]
    assert merge(everything) == merge(everything[::-1])


@pytest.mark.parametrize("source", ["r.pbtxt", "bare.pbtxt", "m.engine"])
def test_covers(cli, source):
    trtbuild.collect(models.relu(), [noise(1, 32), noise(1, 64)], "r.pbtxt")
    trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt")
    Path("bare.pbtxt").write_text(Path("r.pbtxt").read_text())
    cli(f"ranges covers {source}", models.samples([{"x": noise(1, 40)}], "inside"))
    models.samples({"x": noise(1, n)} for n in (32, 48, 64, 96))
    Path("log.csv").write_text("X,count\n1x32,3\n1x96,1\n")
    for data in ("data", "log.csv"):
        text = cli(f"ranges covers {source} {data} --junit j.xml", status=1).stdout
        assert "axis 1 of x is above the max of 64 in 1 of 4 samples (25%), as far as 96" in text
    assert json.loads(cli(f"ranges covers {source} data --json", status=1).stdout)["outside"] == 1
    assert "<failure" in Path("j.xml").read_text()


def interrupted(rows):
    yield from (noise(n, 32) for n in rows)
    raise KeyboardInterrupt


def test_an_interrupted_collection_keeps_what_it_has_seen():
    for rows, options, path, seen in (
        ([2, 3], {}, "r.pbtxt", 2),
        ([4], {"append": True}, "r.pbtxt", 3),
        ([9], {}, "r.partial.pbtxt", 1),
    ):
        with pytest.raises(KeyboardInterrupt):
            trtbuild.collect(models.dense(), interrupted(rows), "r.pbtxt", **options)
        assert (read(path).statistics.samples, read(path).ranges["y"].max) == (seen, (rows[-1], 16))
    assert read("r.pbtxt").statistics.samples == 3


def test_a_long_collection_saves_as_it_goes(monkeypatch):
    def feeds():
        yield from (noise(n, 32) for n in (1, 2, 2))
        assert read("r.partial.pbtxt").statistics.samples == 3

    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    assert trtbuild.collect(models.dense(), feeds(), "r.pbtxt").statistics.samples == 3
    assert not list(Path().glob("*partial*"))


def test_a_session_records_its_shapes():
    models.dense()
    for rows in ([2, 5, 5], [9]):
        with trtbuild.load("model.onnx", record="seen.pbtxt") as session:
            for n in rows:
                session.run(noise(n, 32))
    (profile,) = trtbuild.build("model.onnx", "m.engine", ranges="seen.pbtxt").profiles
    assert (profile["x"].min, profile["x"].opt, profile["x"].max) == ((2, 32), (5, 32), (9, 32))
    with pytest.raises(trtbuild.InputError, match="another model"):
        trtbuild.load(models.relu(), record="seen.pbtxt")
