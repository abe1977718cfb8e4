import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import trtbuild
from benchmarks import detectors
from benchmarks.detection import agreement
from benchmarks.detectors import SMALL, few_images
from tests import models
from tests.cut_models import CASES
from tests.models import noise, relative_error
from tests.operators import EXAMPLES, assert_same
from tests.plugins.test_operators import needs_plugins, single_node

pytestmark = pytest.mark.gpu
both_forms = pytest.mark.parametrize(
    "output", ["m.trtb", pytest.param("m.engine", marks=needs_plugins)]
)


def alone(function, *arguments):
    """In a new process: under TensorRT-RTX, the first engine settles whether TF32 is used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@both_forms
@pytest.mark.parametrize("name", CASES)
def test_the_models_answers(name, output):
    case = CASES[name]
    if output == "m.engine" and "h" in case.segments:
        pytest.skip("it needs the host")
    trtbuild.build(case.save(), output, data=case.feeds, tf32=False, plugins="all")
    alone(check_answers, case, output)


def check_answers(case, output):
    reference = trtbuild.load("model.onnx")
    with trtbuild.load(output) as session:
        for feed in case.feeds * 3:
            expected = reference.run(feed)
            assert_same(session.run(feed).values(), expected.values())
            resident = session.run_device(feed)
            with session.context:
                assert_same(
                    [x.download(session.stream) for x in resident.values()], expected.values()
                )
    assert trtbuild.verify(output, case.feeds, model="model.onnx")


@both_forms
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.endswith("-0")])
def test_each_operator(name, output):
    operator, arrays = EXAMPLES[name]
    feed = single_node(operator, arrays)
    trtbuild.build("model.onnx", output, data=[feed])
    with trtbuild.load(output) as session:
        for _ in range(3):
            assert_same(session.run(feed).values(), operator.reference(*arrays))


def test_going_past_a_range_that_could_not_be_proved():
    case = CASES["a size with no bound"]
    trtbuild.build(case.save(), "m.trtb", data=case.feeds)
    with trtbuild.load("m.trtb") as session:
        with pytest.raises(trtbuild.OutOfRangeError, match=r"of r/Max is \d+, above the max"):
            session.run(noise(20, 8, scale=50))
        assert len(session.run(case.feeds[0])["y"])


def test_without_tf32_products_are_exact():
    x, w = noise(300, 512), noise(512, 512, seed=1)
    model = models.save("(float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }", w=w)
    for tf32 in (True, False):
        trtbuild.build(model, f"{tf32}.engine", data=[x, x[:4]], tf32=tf32)
    exact, _ = alone(run_each, ["False.engine", "True.engine"], x)
    rounded, _ = alone(run_each, ["True.engine", "False.engine"], x)
    expected = np.float64(x) @ w
    assert relative_error(exact, expected) < 1e-5 < relative_error(rounded, expected) < 1e-3


def run_each(engines, x):
    return [trtbuild.load(engine).run(x)["y"] for engine in engines]


@both_forms
@pytest.mark.parametrize(
    ("kind", "plugins"), [("maskrcnn", "all"), ("retinanet", "all"), ("maskrcnn", "nms,topk")]
)
def test_a_narrow_detector(kind, plugins, output):
    if output == "m.engine" and plugins != "all":
        pytest.skip("it needs the host")
    model, feeds = detectors.exported(kind, True, **SMALL), few_images(kind)
    trtbuild.build(model, output, data=feeds, tf32=False, plugins=plugins)
    alone(check_detections, model, feeds, output, plugins)


def check_detections(model, feeds, output, plugins):
    reference = trtbuild.load(model)
    with trtbuild.load(output, specialization="none") as session:
        for feed in [*feeds, detectors.image(123, 124)] * 2:
            same, total = agreement(session.run(feed), reference.run(feed))
            assert same >= 0.99 * total
        if plugins == "all":
            assert session.graphs <= len(feeds) + 1
