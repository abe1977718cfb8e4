"""Seeing inside a plan, and the faults of TensorRT-RTX 1.6.1 that this is for."""

from pathlib import Path

import numpy as np
import pytest

import trtbuild
from benchmarks import zoo
from tests import models
from tests.models import noise, relative_error
from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import staging_folder
from trtbuild.progress import silent

pytestmark = pytest.mark.gpu


@pytest.fixture
def traced(request):
    precision, output = getattr(request, "param", ("fp32", "m.engine"))
    text = """(float[N,64] x) => (float[N,3] y) {
        [up] a = MatMul(x, w)  [relu] b = Relu(a)  [down] c = MatMul(b, v)  y, i = TopK(c, k) }"""
    weights = {"w": noise(64, 512, seed=1), "v": noise(512, 32, seed=2, scale=0.1)}
    model = models.save(text, k=np.array([3]), **weights)
    options = trtbuild.BuildOptions(
        data=[noise(8, 64), noise(300, 64)],
        precision=precision,
        plugins="topk" if output == "m.trtb" else "none",
    )
    with staging_folder(model, Path(output), options, silent) as staging:
        staged = staging.build(Recipe(traced=True))
        if not staged.manifest.backend.is_rtx:
            pytest.skip("only TensorRT-RTX's plans are traced")
        yield staged.path


@pytest.mark.parametrize(
    "traced", [("fp32", "m.engine"), ("fp16", "m.trtb"), ("bf16", "m.engine")], indirect=True
)
def test_a_trace_shows_the_models_tensors_at_every_call(traced):
    seen = []
    with trtbuild.GpuSession(traced, trace=lambda *given: seen.append(given)) as session:
        for seed in range(3):
            seen.clear()
            session.run(x := noise(200, 64, seed=seed))
            b = np.maximum(x @ noise(64, 512, seed=1), 0)
            shown = [a for layer, a in seen if "relu" in layer.nodes and a.size == b.size]
            assert min(relative_error(np.float32(a).reshape(b.shape), b) for a in shown) < 1e-2


def test_what_a_trace_raises_reaches_the_caller(traced):
    session = trtbuild.GpuSession(traced, trace=lambda layer, array: 1 / 0)
    with session, pytest.raises(ZeroDivisionError):
        session.run(noise(8, 64))


@pytest.mark.full
def test_the_fault_in_pp_ocrs_detector_is_located_and_repaired(cli):
    model = zoo.ocr("det")
    models.samples({"x": zoo.page(1, *size)} for size in ((320, 640), (192, 384)))
    cli("build --data data -o det.engine --no-check", model)
    if trtbuild.verify("det.engine", "data", model=model):
        pytest.skip("this TensorRT does not have the fault")
    error = cli("verify det.engine data --bisect --model", model, status=1).stderr
    assert "(Conv): relative error" in error
    assert "is right until it is specialised" in error
    manifest = trtbuild.build(model, "det.engine", data="data", verify=True, tolerance=0.01)
    assert manifest.specialization == "none"
    assert trtbuild.verify("det.engine", "data", model=model, tolerance=0.01)


@pytest.mark.full
def test_a_fault_in_an_unspecialised_kernel_is_located_too():
    model, lines = zoo.ocr("rec"), [zoo.page(1, 48, width) for width in (64, 184)]
    trtbuild.build(model, "rec.engine", data=lines, no_check=True)
    result = trtbuild.verify(
        "rec.engine", lines[:1], model=model, corners=False, specialization="none", bisect=True
    )
    if result:
        pytest.skip("this TensorRT does not have the fault")
    assert (result.departure.node, result.departure.remedy) == ("Conv.56 (Conv)", "eager")
