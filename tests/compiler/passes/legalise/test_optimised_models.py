"""Real models that went through ONNX Runtime's optimisers and quantisers."""

import pytest

import trtbuild
from benchmarks import optimised
from tests.models import relative_error

pytestmark = pytest.mark.full

ERRORS = {
    "minilm-optimised": 1e-5,
    "minilm-quantised": 0.2,
    "minilm-both": 0.2,
    "resnet-qoperator": 0.02,
    "resnet-qdq": 0.02,
}
"""One value that takes the next level moves a quantised MiniLM by 0.1, in ONNX Runtime too."""


@pytest.mark.parametrize("name", ERRORS)
def test_a_stock_plan_builds_from_a_graph_that_is_right_at_unseen_sizes(name, tmp_path):
    optimised.prepare(name, tmp_path)
    manifest = optimised.build(tmp_path, "fp32", save_onnx="saved.onnx")
    assert [segment.kind for segment in manifest.segments] == ["tensorrt"]
    assert manifest.checked.samples and not manifest.checked.dropped
    with trtbuild.load("saved.onnx") as ours, trtbuild.load("model.onnx") as theirs:
        for feed in optimised.unseen(tmp_path):
            (got,), (want,) = (session.run(feed).values() for session in (ours, theirs))
            assert relative_error(got, want) < ERRORS[name]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ERRORS)
def test_the_plan_is_right_at_unseen_sizes(name, precision, tmp_path):
    optimised.prepare(name, tmp_path)
    allowed = optimised.build(tmp_path, precision).checked.tolerance
    assert max(row["error"] for row in optimised.check(tmp_path, precision)) < allowed
