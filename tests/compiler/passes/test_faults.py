"""The table of TensorRT's faults. That each remedy works on a GPU is for test_node_tests_on_gpu.py."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from benchmarks import node_tests
from benchmarks.node_sweeps import sweeps
from tests import models
from tests.compiler.units import unit_of
from tests.cut_models import boxes_and_scores
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.passes.faults.table import FAULTS, avoid_faults, faulty_nodes
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model

RTX, TENSORRT = ("tensorrt-rtx", "1.6.1"), ("tensorrt", "10.13")
LOOP = """(float[4] x) => (float[K,4] steps) {
    end, steps = Loop<body = b (int64 i, bool go, float[4] h) => (bool more, float[4] next, float[4] step) {
        next = Mul(h, half)  m = ReduceMax<keepdims=0>(next)  more = Greater(m, half)  step = Identity(next)
    }>(most, yes, x) }"""


def remedied(path, feeds, target=RTX):
    """Check that the answers stay, and return the faults that were avoided and those that are left."""
    model = load_model(path).ir
    normalise(model)
    expected = [Executor(model, literal=True).run(feed) for feed in feeds]
    unit = run_passes(unit_of(model, backend=target), [avoid_faults])
    model, avoided = unit.model, unit.report.avoided
    for feed, answers in zip(feeds, expected, strict=True):
        assert node_tests.fault_in(Executor(model, literal=True).run(feed), answers, 1e-5) is None
    return model, " ".join(avoided), faulty_nodes(model, unit.backend)


def test_each_remedy_keeps_the_answers_of_the_sweeps():
    met = ""
    for name, (model, feed, _) in sweeps().items():
        onnx.save(model, f"{name}.onnx")
        _, avoided, left = remedied(f"{name}.onnx", [feed], TENSORRT)
        met += avoided + " ".join(left.values())
    unmet = {fault.operators for fault in FAULTS if fault.what not in met}
    assert unmet == {
        "Add Sub",
        "Attention",
        "Clip",
        "TensorScatter",
        "NonMaxSuppression",
        "RNN GRU LSTM",
    }


@pytest.mark.parametrize("counts", [0, 1])
def test_pooling_rounds_up_as_onnx_does_at_every_size(counts):
    pool = f"AveragePool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1, count_include_pad={counts}>"
    path = models.save(f"(float[1,2,T] x) => (float[] y) {{ y = {pool}(x) }}", opset=22)
    model, avoided, _ = remedied(path, [{"x": noise(1, 2, n)} for n in range(1, 9)])
    assert "ceil_mode" in avoided
    assert not any("ceil_mode" in node.attributes for node in model.graph)


@pytest.mark.parametrize("dims", ["2,2,S,4", "2,S,8"])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_row_that_attention_hides_whole_is_made_zero(kind, causal, dims):
    heads = ", q_num_heads=2, kv_num_heads=2" * (dims == "2,S,8")
    text = f"(float[{dims}] x, {kind}[2,1,S,S] m) => (float[] y) {{ y = Attention<is_causal={causal}{heads}>(x, x, x, m) }}"
    seen = np.broadcast_to(np.arange(5) >= [[[[2]]], [[[9]]]], (2, 1, 5, 5))
    mask = seen if kind == "bool" else np.where(seen, 0, -np.inf).astype(np.float32)
    feed = {"x": noise(*map(int, dims.replace("S", "5").split(","))), "m": np.array(mask)}
    assert "hides whole" in remedied(models.save(text, opset=23), [feed])[1]


def test_a_stock_nms_gets_a_threshold_and_one_class_an_image():
    text = "(float[B,N,4] boxes, float[B,C,N] scores) => (int64[K,3] y) { y = NonMaxSuppression(boxes, scores, limit, iou) }"
    path = models.save(text, limit=[9], iou=np.float32([0.5]))
    feeds = [boxes_and_scores(40, -1, batch=2, classes=3), boxes_and_scores(0)]
    model, _, left = remedied(path, feeds, TENSORRT)
    (nms,) = (node for node in model.graph if node.op_type == "NonMaxSuppression")
    assert (nms.inputs[4].const_value.numpy().item(), left) == (np.finfo(np.float32).min, {})
    assert nms.inputs[1].shape[1] == 1
    assert remedied(path, feeds, RTX)[1] == ""


def test_a_loop_that_stops_early_is_kept_from_tensorrt(cli):
    models.save(LOOP, half=0.5, most=20, yes=True)
    models.samples([{"x": np.float32([1, 6, 2, 3])}])
    refusal = cli("build model.onnx --data data -o m.engine", status=3).stderr
    assert "scan outputs do not end" in refusal
    assert "build a bundle" in refusal
    assert "1 loop" in cli("build model.onnx --data data -o m.trtb").stdout


def test_build_says_what_it_rewrote(cli):
    models.save("(float[2,9] x) => (float[2,9] y) { y = LogSoftmax(x) }")
    assert "LogSoftmax: it takes the Log" in cli("build model.onnx -o m.engine").stdout


def test_the_builder_is_stopped_at_its_time_limit(cli):
    Path("m.engine").write_text("old")
    models.save("(float[2] x) => (float[2] y) { y = Relu(x) }")
    result = cli("build model.onnx -o m.engine --builder-timeout 0.001", status=3)
    assert "did not finish in 0.001 s" in result.stderr
    assert Path("m.engine").read_text() == "old"


def test_a_seeded_part_of_onnxs_node_tests_builds():
    chosen = random.Random(0).sample(sorted(node_tests.cases()), 30)
    results = [node_tests.build(name, Path()).partition(":")[0] for name in chosen]
    assert not set(results) & set(node_tests.FAULTS)
    assert results.count("on the GPU") >= 8


@pytest.mark.parametrize(
    "shift",
    ["y = Add(c, k)", "y = Sub(k, c)", "s = Shape(c)  z = ConstantOfShape(s)  y = Add(c, z)"],
)
def test_a_1d_convolution_plus_one_number_builds(shift):
    text = f"(float[1,8,T] x) => (float[1,8,U] y) {{ c = Conv(x, w)  {shift} }}"
    feeds = [{"x": noise(1, 8, n)} for n in (4, 9)]
    manifest = trtbuild.build(models.save(text, w=noise(8, 8, 3), k=2.0), "m.engine", data=feeds)
    assert "plus one number" in " ".join(manifest.avoided)
    assert manifest.checked.cpu_error == 0
