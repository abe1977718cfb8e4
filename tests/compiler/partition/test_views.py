import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise

TWO_KERNELS = """(float[N,12] x) => (float[N,2,1] y, float[N,12] same) {
    rows = Reshape(x, split)  a, i = TopK(rows, three)
    flat = Flatten(a)  b, j = TopK(flat, two)
    y = Unsqueeze(b, last)  same = Identity(x)
}"""
FEEDS = [noise(1, 12), noise(5, 12, seed=1)]


def build():
    models.save(TWO_KERNELS, split=[-1, 2, 6], three=[3], two=[2], last=[-1])
    return trtbuild.build("model.onnx", "m.trtb", data=FEEDS, plugins="topk")


def test_views_beside_kernels_need_no_plan_and_share_buffers():
    manifest = build()
    assert {segment.kind for segment in manifest.segments} == {"kernel"}
    views = [s for s in manifest.segments if s.operator == "TrtbuildView"]
    homes = {
        view.outputs[0].name: [
            manifest.buffers.get(n) for n in (view.inputs[0], view.outputs[0].name)
        ]
        for view in views
    }
    assert homes.pop("same")[1] is None  # An output is never an input's memory.
    assert set(homes) == {"rows", "flat", "y"}
    assert all(source == result is not None for source, result in homes.values())
    assert len({source for source, _ in homes.values()}) == 3


@pytest.mark.gpu
def test_a_bundle_with_no_plan_runs():
    build()
    with trtbuild.load("m.trtb") as session:
        for x in FEEDS * 3:
            results = session.run({"x": x})
            np.testing.assert_array_equal(results["y"][..., 0], -np.sort(-x)[:, :2])
            np.testing.assert_array_equal(results["same"], x)
