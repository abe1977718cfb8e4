"""Shapes that depend on each other or on data, and control flow, as far as no GPU is needed."""

import numpy as np
import pytest

import trtbuild
from tests.dynamic_models import CASES
from trtbuild.runtime.admission import admit
from trtbuild.shapes.feeds import conform, point_of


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
