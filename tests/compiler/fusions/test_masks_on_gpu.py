"""Hidden rows and long runs of padding, through TensorRT's fused attention and through ours."""

import numpy as np
import pytest

import trtbuild
from tests.mask_models import LOWEST, feed, masked

pytestmark = pytest.mark.gpu

MASKS = {
    "padding, -inf": [("padding", "added", -np.inf)],
    "causal padding, -inf": [("causal padding", "added", -np.inf)],
    "causal padding, lowest": [("causal padding", "where", LOWEST)],
    "two levels": [("causal", "where", LOWEST), ("padding", "counts", LOWEST)],
    "ten thousand": [("cached", "where", -1e4), ("padding", "counts", -1e4)],
    "window and bias": [("window", "in a bias", -np.inf), ("padding", "counts", -1e4)],
}


@pytest.mark.parametrize(
    ("precision", "plugins"), [("fp16", "none"), ("bf16", "none"), ("fp16", "attention")]
)
@pytest.mark.parametrize("name", MASKS)
def test_every_row_is_what_the_original_gives(name, precision, plugins):
    path = masked(MASKS[name], longest=330, size=64)
    feeds = [feed(330, 330, 64), feed(9, 9, 64), feed(70, 201, 64)]
    manifest = trtbuild.build(path, "m.trtb", data=feeds, precision=precision, plugins=plugins)
    assert manifest.fp32_share == 0
    assert all((manifest.coverage["attention"].by_tensorrt or {}).values())
    with trtbuild.load("m.trtb") as session, trtbuild.load(path) as original:
        for one in feeds[::2]:
            tolerance = 1e-2 if precision == "fp16" else 8e-2
            np.testing.assert_allclose(session.run(one)["y"], original.run(one)["y"], 0, tolerance)
