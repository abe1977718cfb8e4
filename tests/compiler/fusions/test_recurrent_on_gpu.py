import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.fusions.recurrent_models import layer

pytestmark = pytest.mark.gpu


def built(feed, precision="fp16"):
    data = [feed(2, 1), feed(30, 11)]
    manifest = trtbuild.build(
        "model.onnx", "m.trtb", data=data, precision=precision, plugins="all", no_check=True
    )
    assert [r.fused for r in manifest.regions if r.family == "recurrent"] == [True]
    return trtbuild.load("m.trtb")


@pytest.mark.parametrize(
    ("seed", "hidden", "precision", "tolerance"),
    [
        (3, 128, "fp16", 3e-3),
        (4, 5, "fp16", 3e-3),
        (8, 200, "bf16", 2e-2),
        (9, 512, "fp16", 3e-3),
        (1, 33, "fp32", 2e-3),
    ],
)
def test_a_bundle_gives_onnx_runtimes_answers(seed, hidden, precision, tolerance):
    feed = layer(seed, hidden)
    with built(feed, precision) as session:
        for given in (feed(23, 9), feed(5, 2)):
            results = session.run(given)
            for name, want in trtbuild.load("model.onnx").run(given).items():
                assert models.relative_error(results[name], want) < tolerance


def test_a_length_out_of_range_fails_that_call_alone():
    feed = layer(3)
    with built(feed) as session:
        good = feed(5, 2)
        before = session.run(good)
        with pytest.raises(trtbuild.InputError, match="sequence length"):
            session.run(good | {"l": np.int32([6, 1])})
        np.testing.assert_equal(session.run(good), before)
