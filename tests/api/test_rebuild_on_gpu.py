"""Several profiles, rebuilding, tuning and repair."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.cut_models import CASES
from tests.models import noise, relative_error
from trtbuild.shapes.statistics import Collection

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("graphs", [0, 2])
def test_several_profiles_in_a_bundle(graphs):
    case = CASES["nms and a mean over what it keeps"]
    assert len(trtbuild.build(case.save(), "m.trtb", data=case.feeds, profiles=3).profiles) == 3
    reference = trtbuild.load("model.onnx")
    with trtbuild.load("m.trtb", graphs=graphs, specialization="none") as session:
        for feed in case.feeds[:2] * 3:
            assert relative_error(session.run(feed)["z"], reference.run(feed)["z"]) < 5e-3


def test_widths_from_64_to_2048_cause_few_rebuilds():
    trtbuild.collect(models.relu(), [noise(2, 32), noise(2, 64)], "r.pbtxt")
    trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt")
    done, small = threading.Event(), noise(2, 40)

    def keep_calling():
        calls = 0
        while not done.wait(0.01):
            np.testing.assert_array_equal(session.run(small)["y"], np.maximum(small, 0))
            calls += 1
        return calls

    options = {"rebuild": True, "record": "seen.pbtxt", "specialization": "none"}
    with trtbuild.load("m.engine", **options) as session, ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_calling)
        try:
            for x in (noise(2, width) for width in range(64, 2049, 32)):
                np.testing.assert_array_equal(session.run(x)["y"], np.maximum(x, 0))
            with pytest.raises(trtbuild.OutOfRangeError, match="ceiling"):
                session.run(noise(2, 100_000))
            Path("model.onnx").unlink()
            with pytest.raises(trtbuild.InputError, match="is not at"):
                session.run(noise(3, 64))
        finally:
            done.set()
        assert (session.rebuilds, other.result() > 50) == (5, True)
    assert Collection.read(Path("r.pbtxt")).ranges["x"].max == (2, 2048)
    assert Collection.read(Path("seen.pbtxt")).statistics.samples == 63 + other.result()


def test_an_overflow_is_located_and_repaired(cli):
    """With shapes given by hand, nothing tells the build that `big` leaves FP16's range."""
    models.save(
        """(float[N,32] x) => (float[N,32] y) { a = MatMul(x, w)  b = Relu(a)  c = Mul(b, k)
        big = Mul(c, b)  d = MatMul(big, small)  y = MatMul(d, w) }""",
        w=noise(32, 32),
        small=noise(32, 32, scale=1e-3),
        k=3000.0,
    )
    models.samples([{"x": noise(4, 32)}])
    build = "build model.onnx --opt-shapes x:4x32 --precision fp16 -o m.engine"
    cli(build)
    error = cli("verify m.engine data --model model.onnx --bisect --no-corners", status=1).stderr
    assert "the first tensor to depart is big" in error
    assert "FP32 around" in cli(f"{build} --verify --verify-data data --no-check").stdout
    before = Path("m.engine").read_bytes()
    cli("build model.onnx --data data -o m.engine --verify --tolerance 0", status=1)
    assert Path("m.engine").read_bytes() == before


def test_tuning_keeps_the_faster_and_records_both():
    model = models.save(
        """(float[B,4,S,64] q) => (float[B,4,S,64] y) {
        k = Transpose<perm=[0,1,3,2]>(q)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }"""
    )
    feeds = [noise(1, 4, 2000, 64, scale=0.3)]
    manifest = trtbuild.build(model, "m.trtb", data=feeds, precision="fp16", tune=True, verify=True)
    times = manifest.tuning["attention"]
    assert manifest.fusions["attention"] == (times.ours < times.tensorrt)


def test_a_baseline(cli):
    trtbuild.build(models.dense(), "m.engine", data=[noise(4, 32)])
    baseline = json.loads(cli("bench m.engine --json --iterations 5").stdout)
    for time, status in ((1e9, 0), (1e-3, 1)):
        baseline["timings"][0]["device"]["p50"] = time
        Path("b.json").write_text(json.dumps(baseline))
        cli("bench m.engine --iterations 5 --baseline b.json --max-regression 5%", status=status)


def test_tuning_decides_each_kind_of_layer_once():
    model = models.save(
        """(float16[N,256] x) => (float16[N,64] y) { a = MatMul(x, u)  b = Relu(a)
        c = MatMul(b, v)  d = Relu(c)  y = MatMul(d, w) }""",
        **{
            name: noise(256, size, seed=ord(name), scale=0.06).astype("float16")
            for name, size in zip("uvw", (256, 256, 64), strict=True)
        },
    )
    data = [noise(200, 256).astype("float16")]
    manifest = trtbuild.build(model, "m.trtb", data=data, precision="fp16", tune=True)
    regions = [region for region in manifest.regions if region.family == "linear"]
    assert len({region.kind for region in regions}) == 2 < len(regions)
    for region in regions:
        times = manifest.tuning[region.kind]
        assert region.fused == manifest.tuned[region.kind] == (times.ours < times.tensorrt)
    assert manifest.checked.gpu_error < manifest.checked.tolerance
