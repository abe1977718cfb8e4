"""Shapes that depend on each other or on data, and control flow, as far as no GPU is needed."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.dynamic_models import CASES, cached
from tests.dynamic_networks import NETWORKS
from tests.models import noise
from trtbuild.compiler.analysis.relations import fit_profiles
from trtbuild.compiler.analysis.runnable import Runnable
from trtbuild.compiler.normalise import normalise
from trtbuild.model.load import load_model
from trtbuild.runtime.admission import admit
from trtbuild.shapes.feeds import conform, point_of
from trtbuild.shapes.ranges import excesses


def built(name, **options):
    case = CASES[name]
    return trtbuild.build(case.save(), "m.trtb", data=case.feeds, **case.options | options)


def starting(words):
    return next(name for name in CASES if name.startswith(words))


@pytest.mark.parametrize("name", CASES)
def test_it_builds_for_the_gpu_and_keeps_its_answers(name):
    manifest = built(name, save_onnx="saved.onnx")
    assert "".join(segment.kind[0] for segment in manifest.segments) == CASES[name].kinds
    assert trtbuild.Manifest.from_json(manifest.to_json(), "it") == manifest
    original, saved = trtbuild.load("model.onnx"), trtbuild.load("saved.onnx")
    for feed in CASES[name].later:
        admit(manifest, point_of(conform(feed, manifest.inputs, "it"), original.shape_inputs))
        for key, want in original.run(feed).items():
            np.testing.assert_allclose(saved.run(feed)[key], want, rtol=5e-3, atol=5e-3)


def test_a_profile_obeys_the_relation_between_its_axes_headroom_included():
    (profile,) = built(starting("a mask as long")).profiles
    assert [profile[name].max[0] for name in ("x", "past", "mask")] == [18, 30, 48]
    assert [profile[name].min[0] for name in ("x", "past", "mask")] == [1, 0, 1]


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 40)), min_size=1, max_size=6))
def test_fitted_profiles_hold_every_sample_and_run_at_their_corners(steps):
    normalise(model := load_model(CASES[starting("a mask as long")].save()).ir)
    points, runnable = [point_of(cached(*step), ()) for step in steps], Runnable(model)
    ((profile, _),) = fit_profiles(model, runnable, Counter(points))
    runnable.check(profile)
    assert not any(excesses(profile, point) for point in points)


def test_a_first_step_and_later_ones_get_a_profile_each_if_one_will_not_do():
    tops = {(p["x"].max[0], p["past"].max[0]) for p in built(starting("a table")).profiles}
    assert tops == {(20, 0), (1, 23)}


def test_a_predicted_size_gets_headroom_as_far_as_the_model_runs(cli):
    """The samples have 9 and 13 frames, and the convolution needs 3."""
    for headroom, most in ((0, 28), ("100%", 56)):
        (bounds,) = built(starting("frames"), headroom=headroom).learnt.values()
        assert (bounds.values.min, bounds.values.max) == ((3,), (most,))
    assert "Sizes that the data decides" in cli("inspect m.trtb").stdout


def test_a_branch_is_downcast_by_the_magnitudes_inside_it():
    text = """(float[N,8] x, bool is) => (float[N,8] y) { y = If(is) <
        then_branch = t() => (float[N,8] a) { h = MatMul(x, huge)  a = MatMul(h, w) },
        else_branch = e() => (float[N,8] a) { h = MatMul(x, w)  a = MatMul(h, w) }> }"""
    model = models.save(text, w=noise(8, 8), huge=noise(8, 8, scale=3000))
    feeds = [{"x": noise(4, 8, scale=30), "is": mode} for mode in (True, False)]
    manifest = trtbuild.build(model, "m.trtb", data=feeds, precision="fp16")
    assert manifest.fp32_share == 0.5
    assert list(manifest.kept_in_fp32) == ["collected magnitude outside FP16's range"]


def test_only_new_kinds_of_bundle_have_the_new_format():
    assert [built(starting(words)).format for words in ("a mask as", "a merged")] == [1, 2]


def test_feedback_equals_feeding_by_hand_and_refuses_wrong_names():
    session = trtbuild.load(CASES[starting("a mask as long")].save())
    sequence, past = session.feedback({"present": "past"}), noise(0, 8)
    for step in range(3):
        feed = {"x": noise(1, 8, seed=step), "mask": noise(step + 1, 1)}
        with pytest.raises(trtbuild.InputError):
            sequence.run(feed | {"mask": noise(9, 1)})
        found = sequence.run(feed if step else feed | {"past": past})
        want, past = session.run(feed | {"past": past}).values()
        np.testing.assert_equal(found, {"y": want})
    for fed, words in (
        ({"presnt": "past"}, "did you mean 'present'"),
        ({"present": "pas"}, "did you mean 'past'"),
        ({"present": "past", "y": "past"}, "from one output"),
    ):
        with pytest.raises(trtbuild.InputError, match=words):
            session.feedback(fed)


def built_network(name, precision):
    """Return the samples that the build was not shown."""
    pytest.importorskip("transformers")
    shown, unseen = NETWORKS[name]()
    options = {"precision": precision, "plugins": "all" if precision == "fp16" else "auto"}
    manifest = trtbuild.build("model.onnx", "m.trtb", data=shown, save_onnx="saved.onnx", **options)
    assert manifest.host_cost is None
    assert len(manifest.profiles) == 1
    assert (manifest.fp32_share or 0) < 0.05
    return unseen


@pytest.mark.parametrize("name", NETWORKS)
def test_exported_networks(name):
    unseen = built_network(name, "fp32" if name == "fastspeech" else "fp16")
    assert trtbuild.verify("saved.onnx", unseen, model="model.onnx")
