"""What `build` checks by default, and how it mends what differs."""

import time
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.conftest import has_gpu
from tests.models import noise, relative_error
from trtbuild.artifact.storage import read_manifest
from trtbuild.calibration.picks import Picks
from trtbuild.calibration.sample import Sample
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.passes import gelu
from trtbuild.compiler.precision.named import BY_THE_CHECK
from trtbuild.model.load import load_model
from trtbuild.verification.reference import Reference

FEEDS = [{"x": noise(n, 32, seed=n)} for n in (5, 1, 9, 3)]
AGES = """(double[2,8] now, double[2,8] then) => (float[2,4] y) {
    age = Sub(now, then)  f = Cast<to=1>(age)  y = MatMul(f, w) }"""
TIMES = {"now": 1.7e9 + np.abs(noise(2, 8), dtype=float), "then": np.full((2, 8), 1.7e9)}


def cancelling():
    """Every magnitude fits FP16, but the offset leaves nothing of what it is added to."""
    return models.save(
        """(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  r = Tanh(h)  up = Add(r, offset)
        down = Sub(up, offset)  s = Relu(down)  m = MatMul(s, w)  y = Add(m, h) }""",
        w=noise(32, 32, scale=0.2),
        offset=4000.0,
    )


def error_of(path, feed):
    return relative_error(
        trtbuild.load("m.onnx").run(feed)["y"], trtbuild.load(path).run(feed)["y"]
    )


def test_build_says_what_it_checked_and_what_it_did_not(cli):
    models.dense()
    models.samples(FEEDS)
    said = cli("build model.onnx --data data --precision fp16 -o m.engine").stdout
    assert "Checked the graph on the CPU, on 3 of 4 samples" in said
    assert ("has not been run" in cli("inspect m.engine").stdout) != has_gpu()
    assert 0 < read_manifest(Path("m.engine")).checked.cpu_error < 2e-3
    assert (
        "--no-check was given" in cli("build model.onnx --data data -o m.engine --no-check").stdout
    )
    by_hand = "build model.onnx --min-shapes x:1x32 --opt-shapes x:1x32 -o m.engine --max-shapes"
    assert "had no samples" in cli(by_hand, "x:9x32").stdout
    assert "3 of 4 samples" in cli(by_hand, "x:9x32", "--verify-data", "data").stdout
    assert "outside" in cli(by_hand, "x:8x32", "--verify-data", "data", status=2).stderr


def test_the_fewest_nodes_are_kept_in_fp32(caplog):
    path, options = cancelling(), {"precision": "fp16", "save_onnx": "m.onnx"}
    trtbuild.build(path, "m.engine", data=FEEDS, check=False, **options)
    assert error_of(path, FEEDS[3]) > 0.1
    manifest = trtbuild.build(path, "m.engine", data=iter(FEEDS), **options)
    assert manifest.kept_in_fp32 == {BY_THE_CHECK: ["up", "down"]}
    assert "up, down" in caplog.text
    assert error_of(path, FEEDS[3]) < 2e-3


def test_a_rewrite_at_fault_is_left_out(monkeypatch, caplog):
    monkeypatch.setattr(gelu, "COEFFICIENTS", -gelu.COEFFICIENTS)
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  y = Gelu(h) }"
    path = models.save(text, opset=20, w=noise(32, 32, scale=0.2))
    manifest = trtbuild.build(path, "m.engine", data=FEEDS, precision="fp16", save_onnx="m.onnx")
    assert (manifest.checked.dropped, manifest.kept_in_fp32) == (["gelu"], {})
    assert "left out, as it changed the model's answers: gelu" in caplog.text
    assert error_of(path, FEEDS[3]) < 2e-3


def test_float64_that_matters_fails_a_plan_and_runs_on_a_bundles_host(cli):
    models.save(AGES, w=noise(8, 4))
    models.samples([TIMES])
    Path("m.engine").write_text("old")
    assert "build a bundle" in cli("build model.onnx --data data -o m.engine", status=1).stderr
    assert Path("m.engine").read_text() == "old"
    assert "compute in float32" in cli("build model.onnx -o m.engine").stderr
    assert "TensorRT has no float64" in cli("build model.onnx --data data -o m.trtb").stdout
    host, plan = read_manifest(Path("m.trtb")).segments
    assert (host.kind, host.inputs, plan.kind) == ("host", ["now", "then"], "tensorrt")


def test_near_ties_are_no_fault():
    text = "(float[N,32] x) => (int64[N,200] y) { h = MatMul(x, w)  v, y = TopK(h, k) }"
    path = models.save(text, w=noise(32, 2000), k=[200])
    manifest = trtbuild.build(path, "m.engine", data=FEEDS, precision="fp16")
    assert manifest.kept_in_fp32 == {}
    assert "near ties" in manifest.checked.unchecked[0]


def test_a_choice_that_rounding_ruins_is_mended():
    text = "(float[N,32] x) => (int64[N,1] y) { h = Add(x, offset)  y = ArgMax<axis=1>(h) }"
    manifest = trtbuild.build(
        models.save(text, offset=9000.0), "m.engine", data=FEEDS, precision="fp16"
    )
    assert manifest.kept_in_fp32 == {BY_THE_CHECK: ["h"]}


def test_random_outputs_and_the_models_own_nan_are_passed_over():
    text = (
        "(float[N,32] x) => (float[N,32] y, float[N,32] z) { y = Sqrt(x)  z = RandomNormalLike(x) }"
    )
    checked = trtbuild.build(models.save(text), "m.trtb", data=FEEDS).checked
    assert (checked.samples, checked.unchecked) == (3, ["z, which is random"])


def test_it_is_bounded_in_time(caplog):
    checked = trtbuild.build(models.dense(), "m.engine", data=FEEDS, check_seconds=1e-9).checked
    assert checked.samples == 0
    assert "not checked: the graph, as --check-seconds" in caplog.text


def test_picks_are_copies_of_the_smallest_the_largest_and_the_first():
    picks, shared = Picks(), np.zeros(9)
    for size in (4, 5, 6, 9, 0, 2):
        shared[:] = size
        picks.offer(Sample(str(size), {"x": shared[:size]}))
    assert [sample.feed["x"].tolist() for sample in picks.samples()] == [[n] * n for n in (2, 4, 9)]


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(x)  y = Log(p)",
        "p = Sigmoid(x)  q = Sub(one, p)  y = Log(q)",
        "e = Exp(x)  y = Div(one, e)",
        "p = Sigmoid(x)  m = MatMul(p, bank)  y = Log(m)",
    ],
)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_small_values_into_a_log_or_a_divisor_need_no_samples(body, precision):
    text = f"(float[4,32] x) => (float[4,32] y) {{ {body} }}"
    path = models.save(text, one=1.0, bank=np.eye(32, dtype=np.float32))
    trtbuild.build(path, "m.engine", precision=precision, save_onnx="m.onnx")
    assert error_of(path, np.linspace(-15, 12, 128, dtype=np.float32).reshape(4, 32)) < 1e-5


def test_coordinates_and_large_integers_stay_exact():
    text = """(float[1,2,8,2048] x, float[1,8,64,2] grid, int64[4] id) => (float[] y, int64[4] z) {
        y = GridSample(x, grid)  wrapped = Mul(big, big)  r = Mod(id, n)  z = Add(r, wrapped) }"""
    path = models.save(text, big=2**40 + 1, n=1000003)
    feed = {
        "x": noise(1, 2, 8, 2048),
        "grid": np.tanh(noise(1, 8, 64, 2)),
        "id": 2**50 + np.arange(4),
    }
    manifest = trtbuild.build(path, "m.trtb", data=[feed], precision="fp16", save_onnx="m.onnx")
    assert BY_THE_CHECK not in manifest.kept_in_fp32
    assert error_of(path, feed) == 0
    assert (trtbuild.load("m.onnx").run(feed)["z"] == feed["id"] % 1000003 + 2**41 + 1).all()


def test_an_output_that_the_last_bit_of_the_inputs_moves_is_checked_only_for_its_loudness():
    text = "(float[N,8] x) => (float[N,8] y) { h = Mul(x, huge)  y = Sin(h) }"
    normalise(model := load_model(models.save(text, huge=1e7)).ir)
    reference = Reference(model, [Sample("it", {"x": noise(9, 8)})], 5e-3)
    want = reference.answer(0, time.monotonic() + 60)["y"]
    for got, passes in ((want[::-1], True), (want / 9, False), (want * np.nan, False)):
        assert bool(reference.judge(0, {"y": got}, rounds=False).faults) != passes
    assert "when the last bit of its inputs does" in reference.notes[0]


def test_a_length_from_rounded_durations_may_move_a_little():
    text = """(float[N] d) => (float[K] y) {
        c = Ceil(d)  n = ReduceSum<keepdims=0>(c)  r = Range(zero, n, one)  y = Cos(r) }"""
    normalise(model := load_model(models.save(text, zero=0.0, one=1.0)).ir)
    reference = Reference(model, [Sample("it", {"d": np.float32([19.5, 20.5])})], 5e-3)
    want = reference.answer(0, time.monotonic() + 60)["y"]
    for got, passes in ((want[1:], True), (want[9:], False), (-want, False), (9 * want[1:], False)):
        assert bool(reference.judge(0, {"y": got}, rounds=True, resizes=True).faults) != passes
    assert reference.judge(0, {"y": want[1:]}, rounds=True).faults
