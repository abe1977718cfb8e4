import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from benchmarks.soak import heap
from tests import models
from tests.models import noise, relative_error
from trtbuild.runtime import host_memory
from trtbuild.runtime.plan import SHAPES_A_CONTEXT

pytestmark = pytest.mark.gpu


@pytest.fixture
def engine():
    feeds = [noise(1, 32), noise(64, 32)]
    trtbuild.build(models.dense(), "m.engine", data=feeds, precision="fp16", no_check=True)
    return "m.engine"


def expected(x):
    return np.tanh(x @ noise(32, 16, seed=1, scale=0.2) + noise(16, seed=2))


def test_graphs_are_bounded_and_give_fresh_answers(engine):
    sizes = [2, 2, 2, 5, 5, 2, 64, 64, 2, 2, 1, 7, 7, 5, 5, 64, 64, 7, 5, 5]
    with trtbuild.load(engine, graphs=3) as session:
        for seed, rows in enumerate(sizes):
            x = noise(rows, 32, seed=seed)
            assert relative_error(session.run({"x": x})["y"], expected(x)) < 3e-3
            assert session.graphs <= 3
        assert session.graphs == 3
    with pytest.raises(trtbuild.InputError, match="closed"):
        session.run(x)


def test_changing_shapes_leave_host_memory_flat(engine):
    inputs = [noise(rows, 32) for rows in range(1, 7)]
    with trtbuild.load(engine, graphs=1, specialization="none") as session:

        def heap_after_a_round():
            for number in range(8 * SHAPES_A_CONTEXT):  # Every other call replays a graph.
                x = inputs[number // 2 % 6]
                assert relative_error(session.run(x)["y"], expected(x)) < 3e-3
            return heap()

        first = heap_after_a_round()
        assert heap_after_a_round() < first + 1  # With one context for good, it would be 4 MiB.


def test_answers_stay_right_when_kernels_are_loaded_again(engine, monkeypatch, caplog):
    monkeypatch.setattr(host_memory, "BUDGET", -1)
    with caplog.at_level("INFO", "trtbuild"), trtbuild.load(engine) as session:
        for seed, rows in enumerate([2, 2, 64, 64, 2, 2, 7, 64, 2, 2]):
            x = noise(rows, 32, seed=seed)
            assert relative_error(session.run(x)["y"], expected(x)) < 3e-3
    assert "loaded again" in caplog.text
    assert "compiled again" not in caplog.text


def test_device_arrays_in_and_out(engine):
    torch = pytest.importorskip("torch")
    with trtbuild.load(engine) as session:
        for seed in range(4):
            x = noise(8, 32, seed=seed)
            y = session.run_device(torch.from_numpy(x).cuda())["y"]
            assert relative_error(torch.as_tensor(y, device="cuda").cpu(), expected(x)) < 3e-3
        with pytest.raises(trtbuild.InputError, match="not contiguous"):
            session.run(torch.zeros(32, 8, device="cuda").T)
        with pytest.raises(trtbuild.InputError, match="holds float64"):
            session.run(torch.zeros(8, 32, device="cuda").double())


def test_threads_share_a_session(engine):
    with trtbuild.load(engine, graphs=4) as session, ThreadPoolExecutor(4) as pool:
        inputs = [noise(1 + n % 6, 32, seed=n) for n in range(200)]
        for x, result in zip(inputs, pool.map(session.run, inputs), strict=True):
            assert relative_error(result["y"], expected(x)) < 3e-3


def test_a_shape_outside_the_profile(engine):
    with trtbuild.load(engine) as session:
        with pytest.raises(
            trtbuild.OutOfRangeError, match="axis 0 of x is 96, above the max of 64"
        ):
            session.run(noise(96, 32))
        assert session.run(noise(3, 32))["y"].shape == (3, 16)


def test_an_empty_batch():
    trtbuild.build(models.dense(), "m.engine", data=[noise(0, 32), noise(4, 32), noise(4, 32)])
    with trtbuild.load("m.engine") as session:
        assert [session.run(noise(n, 32))["y"].shape[0] for n in (0, 0, 4, 0)] == [0, 0, 4, 0]


def test_a_shape_tensor():
    feeds = [{"x": noise(1, 3, seed=n), "size": np.array([n, 3])} for n in (2, 5, 9, 5, 2)]
    trtbuild.build(models.expand(), "m.engine", data=feeds)
    assert trtbuild.verify("m.engine", feeds, model="model.onnx").passed


def fused_layer_norm():
    text = "(float[N,64] x) => (float[N,64] y) { y = LayerNormalization(x, g) }"
    return models.save(text, g=noise(64))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (models.layer_norm, [noise(4, 64, scale=300)]),
        (fused_layer_norm, [noise(4, 64, scale=300)]),
        (models.masked_softmax, [models.masked_feed()]),
        (models.convnet, [noise(1, 3, 16, 16), noise(4, 3, 64, 48)]),
    ],
)
def test_precision_on_the_gpu(model, feeds, precision):
    trtbuild.build(model(), "m.engine", data=feeds, precision=precision)
    result = trtbuild.verify("m.engine", feeds, model="model.onnx")
    assert result.passed, result


def test_the_commands(engine, cli):
    models.samples({"x": noise(n, 32)} for n in (2, 3, 3))
    cli("run m.engine data -o out")
    assert relative_error(np.load("out/000001.npz")["y"], expected(noise(3, 32))) < 3e-3
    report = json.loads(cli("verify m.engine data --model model.onnx --json").stdout)
    assert [case["shapes"]["x"][0] for case in report["cases"]] == [2, 3, 3, 1, 64]
    cli("verify m.engine data --model", models.dense("other.onnx", seed=7), status=1)
    timings = json.loads(cli("bench m.engine data --json --iterations 5").stdout)["timings"]
    assert [timing["shapes"]["x"] for timing in timings] == [[2, 32], [3, 32]]
    assert "p50" in cli("bench m.engine --iterations 5 --no-graphs").stdout
    assert "can run on" in cli("doctor --require-gpu").stdout


def test_compiled_kernels_are_kept(engine, monkeypatch, caplog):
    monkeypatch.setenv("TRTBUILD_CACHE", "cache")
    with trtbuild.load(engine) as session:
        if not session.manifest.backend.is_rtx:
            pytest.skip("only TensorRT-RTX compiles at run time")
        session.run(noise(2, 32))
    (kept,) = Path("cache/runtime").iterdir()
    trtbuild.load(engine).close()
    assert "damaged" not in caplog.text
    os.truncate(kept, 40)
    with trtbuild.load(engine) as session:
        assert relative_error(session.run(noise(2, 32))["y"], expected(noise(2, 32))) < 3e-3
    assert "damaged" in caplog.text


def test_build_warns_and_run_refuses_in_the_same_words(cli):
    from trtbuild.gpu.devices import require_gpu

    models.dense()
    models.samples([{"x": noise(2, 32)}])
    other = "sm86" if require_gpu().target != "sm86" else "sm89"
    warning = cli(f"build model.onnx -o m.engine --data data --backend rtx --target {other}").stderr
    refusal = cli("run m.engine data -o out", status=3).stderr
    assert f"it is built for {other}" in refusal
    assert refusal.removeprefix("error: ") in warning
