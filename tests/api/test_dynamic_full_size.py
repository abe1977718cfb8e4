"""Real models that generate, speak and listen, with their real weights."""

import pytest

import trtbuild
from benchmarks import dynamic
from tests.conftest import has_gpu
from tests.test_examples import EXAMPLES, shell

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", dynamic.MODELS)
def test_it_builds_for_the_gpu_and_is_right_at_other_sizes(name):
    """With no GPU, the rewritten graph answers."""
    model = dynamic.MODELS[name].fetch()
    manifest = dynamic.build(name, model, save_onnx="saved.onnx", no_check=True)
    assert manifest.host_cost is None or (name, manifest.host_cost.share) == ("kokoro", 0)
    assert len(manifest.profiles) == 1
    with trtbuild.load(dynamic.engine_of(name) if has_gpu() else "saved.onnx") as session:
        found = dynamic.accuracy(name, session, model)
    print(found)
    if name == "kokoro":
        assert max(found["spectra's errors"]) <= 2 * max(found["its own spectra's"])
    else:
        assert max(found["errors"]) < 5e-3
    assert found.get("tokens equal", 64) == 64


def test_the_example_of_generation():
    assert "The best way to run a model on a GPU is to " in shell(
        EXAMPLES / "generation/run.sh", "out"
    )


def test_the_example_of_speech():
    seconds = shell(EXAMPLES / "speech/run.sh", "out").split("hello.wav: ")[1].split()[0]
    assert 1 < float(seconds) < 4
