"""Real models in INT8 and FP8, judged on real inputs that the build never had."""

from pathlib import Path

import numpy as np
import pytest

import trtbuild
from benchmarks import inputs, zoo
from benchmarks.quantisation import MODELS, answers, quality
from examples.text_embedding.samples import SENTENCES
from tests.test_examples import EXAMPLES, shell

pytestmark = [pytest.mark.full, pytest.mark.hub]


def crops(count, *, centred):
    """Seeded parts of a few photographs, which are far less varied than the benchmark's."""
    random, whole = np.random.default_rng(0), zoo.photographs(288, 288)
    corners = enumerate(random.integers(0, 64, (count, 2)))
    parts = np.stack([whole[n % len(whole), :, y : y + 224, x : x + 224] for n, (y, x) in corners])
    mean, deviation = (
        (0.5, 0.5) if centred else (inputs.MEAN[:, None, None], inputs.DEVIATION[:, None, None])
    )
    return [{"pixels": pair} for pair in np.split((parts - mean) / deviation, count // 2)]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", MODELS)
def test_most_of_the_work_is_quantised_and_the_answers_stay(name, precision):
    if name in ("resnet50", "vit"):
        feeds = crops(32, centred=name == "vit")
    else:
        names = ["input_ids", "attention_mask", "token_type_ids"][: 2 + (name == "minilm")]
        feeds = inputs.sentences(SENTENCES, 2, names, 32)
    model, held_out = MODELS[name](), feeds[::4]
    given = [feed for n, feed in enumerate(feeds) if n % 4]
    manifest = trtbuild.build(
        model, "m.engine", data=given, precision=precision, save_onnx="q.onnx"
    )
    assert manifest.quantisation.share >= 0.7 and not manifest.has_plugins
    found = quality(answers(Path("q.onnx"), held_out), answers(model, held_out), held_out)
    assert found["error"] < 0.15 and found.get("mean cosine", 1) >= 0.99


def test_the_example():
    assert shell(EXAMPLES / "quantisation/run.sh", "out").count("held-out samples") == 2
    assert "<h2>Quantisation</h2>" in Path("out/fp8.html").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_engine_agrees_with_its_graph_on_the_cpu(precision):
    feeds = inputs.sentences(SENTENCES, 2, ["input_ids", "attention_mask", "token_type_ids"], 32)
    trtbuild.build(zoo.minilm(), "m.trtb", data=feeds, precision=precision, save_onnx="q.onnx")
    assert trtbuild.verify("m.trtb", feeds, model="q.onnx", tolerance=0.1)
