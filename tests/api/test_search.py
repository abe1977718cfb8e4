"""The search of --tune, over made-up costs: what is tested is its choices, and not any speed."""

import itertools

import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.api.recipe import Recipe
from trtbuild.api.search import MOST_KINDS, Search
from trtbuild.api.staging import staging_folder
from trtbuild.artifact.manifest import Choice
from trtbuild.options.build import BuildOptions
from trtbuild.progress import silent


def searched(gains, start, cut=0.0, blocks=12, fixed=()):
    """`gains` has what ours saves for each kind. Neighbours that differ cost a `cut`."""
    trials = []

    def trial(what, tuned):
        trials.append(tuned)
        regions = []
        for block, kind in itertools.product(range(blocks), gains):
            family = kind.partition(":")[0]
            is_fused = kind in fixed or tuned.get(kind, tuned.get(family, start))
            regions.append(Choice(family, f"{kind} {block}", is_fused, "", kind))
        cuts = sum(a.fused != b.fused for a, b in itertools.pairwise(regions))
        return regions, 1e4 + cut * cuts - sum(gains[r.kind] for r in regions if r.fused)

    search = Search(trial, *trial("", {}))
    search.run()
    builds = len(trials) - 1
    return {r.kind for r in trial("", search.tuned)[0] if r.fused}, builds, search.times


@pytest.mark.parametrize("start", [False, True])
def test_each_kind_goes_the_faster_way_with_one_build_for_all_its_blocks(start):
    gains = {"linear: a": 5, "linear: b": -2, "linear: c": 1, "norm: a": -1, "conv: a": 3}
    fused, builds, times = searched(gains, start)
    assert fused == {kind for kind, gain in gains.items() if gain > 0}
    assert builds <= 7
    assert times["linear: b"][0] - times["linear: b"][1] == 24


def test_a_slow_region_stays_where_leaving_it_would_cost_cuts():
    gains = {"linear: a": 5, "norm: a": -1, "linear: b": 5}
    assert searched(gains, False, cut=20)[0] == set(gains)


def test_what_tensorrt_cannot_build_is_not_reported_as_measured():
    fused, _, times = searched({"nms: a": -5, "topk: a": -1}, True, fixed=["nms: a"])
    assert fused == {"nms: a"} and "nms" not in times and "topk" in times


def test_the_builds_are_bounded():
    gains = {f"conv: {number}": 1 if number < 100 else -1 for number in range(128)}
    fused, builds, _ = searched(gains, True, blocks=1)
    assert builds <= MOST_KINDS + 1 and len(fused) == 100


def test_a_choice_for_a_kind_reaches_its_regions_and_a_rebuild():
    model = models.save(
        """(float[N,64] x) => (float[N,32] y) { a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)
        d = Relu(c)  y = MatMul(d, w) }""",
        **{name: noise(64, n, seed=ord(name)) for name, n in zip("uvw", (64, 64, 32), strict=True)},
    )
    options = BuildOptions(data=[noise(3, 64), noise(9, 64)], precision="fp16", no_check=True)
    tuned = {"linear": True, "linear: MatMul 64x32 to ?x32": False}
    with staging_folder(model, model.with_suffix(".trtb"), options, silent) as staging:
        manifest = staging.build(Recipe(tuned=tuned)).manifest
    found = [
        (region.kind, region.fused) for region in manifest.regions if region.family == "linear"
    ]
    assert found == [("linear: MatMul 64x64 to ?x64", True)] * 2 + [([*tuned][1], False)]
    assert Recipe.of(trtbuild.Manifest.from_json(manifest.to_json(), "")).tuned == tuned
