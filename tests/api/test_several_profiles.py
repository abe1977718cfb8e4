import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtbuild
from benchmarks import zoo
from tests import models
from tests.models import noise
from trtbuild.api.rebuild import grow
from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import settle_shapes
from trtbuild.artifact.storage import read_manifest
from trtbuild.model.load import load_model
from trtbuild.options.build import BuildOptions
from trtbuild.progress import silent
from trtbuild.runtime.admission import admit
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.merging import of_inputs
from trtbuild.shapes.ranges import CORNERS, Point, excesses
from trtbuild.shapes.splitting import split
from trtbuild.shapes.statistics import Collection


def at(*shape):
    return Point({"x": shape})


def profiles_of(model, **options):
    recipe, check = settle_shapes(load_model(model), BuildOptions(**options), Recipe(), silent)
    check()
    return recipe.profiles


def cost(profiles, counts):
    volumes = [Point.at(profile, "max").volume for profile in profiles]
    return sum(
        n * min(v for v, profile in zip(volumes, profiles, strict=True) if not excesses(profile, p))
        for p, n in counts.items()
    )


shapes = st.builds(at, st.integers(1, 6), st.integers(1, 40))


@given(st.dictionaries(shapes, st.integers(1, 50), min_size=1), st.none() | st.integers(1, 5))
def test_the_profiles_leave_no_gap_and_each_opt_is_real(counts, number):
    whole = of_inputs(counts, "").ranges
    profiles = split(whole, counts, number)
    assert len(profiles) <= (number or 4)
    for profile in profiles:
        assert Point.at(profile, "opt") in counts
        assert not excesses(profile, Point.at(profile, "opt"))
    for shape in itertools.product(
        *(range(a, b + 1) for a, b in zip(whole["x"].min, whole["x"].max, strict=True))
    ):
        assert not all(excesses(profile, at(*shape)) for profile in profiles)


@given(st.dictionaries(st.integers(1, 200).map(at), st.integers(1, 50), min_size=2, max_size=9))
def test_two_profiles_on_one_axis_are_the_cheapest_two(counts):
    widths = sorted(point.shapes["x"][0] for point in counts)
    least = min(
        sum(n * (cut if p.shapes["x"][0] <= cut else widths[-1]) for p, n in counts.items())
        for cut in widths
    )
    assert cost(split(of_inputs(counts, "").ranges, counts, 2), counts) == least


@pytest.mark.parametrize("number", ["2", "auto"])
@pytest.mark.parametrize("output", ["m.engine", "m.trtb"])
def test_widths_near_32_and_near_1024(cli, number, output):
    models.relu()
    models.samples({"x": noise(1, n)} for n in [30, 32, 32, 34] * 9 + [1000, 1024, 1024, 1030])
    cli(f"build model.onnx --data data --profiles {number} -o {output}")
    manifest = read_manifest(Path(output))
    assert [[p["x"].at(c)[1] for c in CORNERS] for p in manifest.profiles] == [
        [30, 32, 34],
        [34, 1024, 1030],
    ]
    assert [admit(manifest, at(1, n)) for n in (31, 34, 500, 1030)] == [0, 0, 1, 1]


def test_several_profiles_need_statistics(cli):
    models.relu()
    assert (
        "how often"
        in cli("build model.onnx --opt-shapes x:1x4 --profiles 2 -o m.engine", status=2).stderr
    )


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(2, 30)), min_size=1, max_size=6),
    st.integers(0, 150),
)
def test_every_sample_is_held_and_every_bound_runs(sizes, percent):
    feeds = [noise(batch, 1, 8, 2 * half) for batch, half in sizes]
    profiles = profiles_of(models.pool_and_resize(), data=feeds, headroom=f"{percent}%", profiles=3)
    for x in feeds:
        assert not all(excesses(profile, at(*x.shape)) for profile in profiles)
    session = trtbuild.load("model.onnx")
    for point in (Point.at(profile, corner) for profile in profiles for corner in CORNERS):
        assert session.run(synthesise(session.inputs, point))["y"].shape == point.shapes["x"]
        assert point.shapes["x"][2] == 8


def test_headroom_stays_on_sizes_that_run():
    (profile,) = profiles_of(
        models.pool_and_resize(), data=[noise(1, 1, 8, n) for n in (12, 20)], headroom=0.25
    )
    assert (profile["x"].min, profile["x"].max) == ((1, 1, 8, 8), (1, 1, 8, 26))


def test_headroom_moves_inputs_together_and_says_where_it_stops(caplog):
    feeds = [{"a": noise(2, n), "b": noise(2, n)} for n in (10, 45)]
    (profile,) = profiles_of(models.positions(), data=feeds, headroom="25%", batch=16)
    assert profile["a"] == profile["b"]
    assert (profile["a"].min, profile["a"].max) == ((1, 8), (16, 50))
    assert "stops at 50, not 57" in caplog.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--headroom 25", "25%"),
        ("--batch 8:2", "MIN:MAX"),
        ("--profiles 0", "1 or more"),
        ("--keep-fp32 yy", "did you mean 'y'"),
    ],
)
def test_bad_options(cli, flags, words):
    models.relu()
    assert words in cli(f"build model.onnx --opt-shapes x:1x4 -o m.engine {flags}", status=2).stderr


@pytest.mark.hub
def test_minilm_stops_at_512():
    (profile,) = profiles_of(
        zoo.minilm(), data=[zoo.tokens(1, 8), zoo.tokens(1, 480)], headroom=0.25
    )
    assert {bounds.max for bounds in profile.values()} == {(1, 512)}


@pytest.mark.full
def test_ppocrs_detector_keeps_to_multiples_of_32():
    feeds = [noise(1, 3, 96, 160), noise(1, 3, 224, 416)]
    (profile,) = profiles_of(zoo.ocr("det"), data=feeds, headroom=0.25)
    assert (profile["x"].min, profile["x"].max) == ((1, 3, 64, 128), (1, 3, 288, 544))


@pytest.fixture
def engine():
    trtbuild.collect(
        models.positions(), [{"a": noise(2, n), "b": noise(2, n)} for n in (4, 8)], "r.pbtxt"
    )
    trtbuild.build("model.onnx", "out/m.engine", ranges="r.pbtxt", precision="fp16")
    return Path("out/m.engine")


def both(*shape):
    return Point({"a": shape, "b": shape})


def test_a_bound_doubles_as_far_as_the_model_runs(engine):
    seen = Counter()
    for length in range(8, 51):
        grow(engine, both(2, length))
        seen[read_manifest(engine).profiles[0]["b"].max] += 1
    assert list(seen) == [(2, 8), (2, 16), (2, 32), (2, 50)]
    assert Collection.read(Path("r.pbtxt")).ranges["a"].max == (2, 50)
    assert read_manifest(engine).precision == "fp16"
    assert grow(engine, both(1, 3))
    assert read_manifest(engine).profiles[0]["a"].min == (1, 2)


def test_a_refused_or_failed_rebuild_changes_nothing(engine):
    def reject(staged):
        raise trtbuild.MachineError("it does not load")

    files = [engine, Path("out/m.engine.json"), Path("r.pbtxt")]
    before = [file.read_bytes() for file in files]
    with pytest.raises(trtbuild.OutOfRangeError, match="--max-growth"):
        grow(engine, both(100_000, 8))
    with pytest.raises(trtbuild.InputError, match="does not run"):
        grow(engine, both(2, 51))
    with pytest.raises(trtbuild.MachineError):
        grow(engine, both(2, 9), accept=reject)
    models.relu()
    with pytest.raises(trtbuild.InputError, match="has changed"):
        grow(engine, both(2, 9))
    assert [file.read_bytes() for file in files] == before


def test_a_rebuild_neither_makes_an_engine_stale_nor_hides_that_it_is(engine, cli):
    table = 'model = "model.onnx"\nranges = "r.pbtxt"\noutput = "out/m.engine"\nprecision = "fp16"'
    Path("trtbuild.toml").write_text(f"[engines.m]\n{table}")
    grow(engine, both(2, 9))
    cli("sync --check")
    trtbuild.collect("model.onnx", [{"a": noise(7, 4), "b": noise(7, 4)}], "r.pbtxt", append=True)
    grow(engine, both(2, 17))
    assert "the ranges changed" in cli("sync --check", status=1).stdout


def test_the_ceiling_counts_from_the_first_build(engine):
    grow(engine, both(5, 8), max_growth=3)
    assert read_manifest(engine).profiles[0]["a"].max == (5, 8)
    with pytest.raises(trtbuild.OutOfRangeError, match="ceiling"):
        grow(engine, both(7, 8), max_growth=3)


def test_bisect_names_the_first_tensor_that_departs(cli):
    chain = " ".join(f"t{n + 1} = Add(t{n}, {'odd' if n == 150 else 'c'})" for n in range(200))
    text = f"(float[N] t0) => (float[N] y) {{ {chain} y = Neg(t200) }}"
    models.save(text, c=0.01, odd=0.01)
    models.save(text, "faulty.onnx", c=0.01, odd=3.0)
    models.samples([{"t0": np.ones(4, np.float32)}])
    error = cli("verify faulty.onnx data --model model.onnx --bisect", status=1).stderr
    assert "the first tensor to depart is t151" in error


def test_keep_fp32():
    manifest = trtbuild.build(
        models.dense(), "m.engine", data=[noise(1, 32)], precision="fp16", keep_fp32=["a"]
    )
    assert len(manifest.kept_in_fp32["asked for"]) == 1
