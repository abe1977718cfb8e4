"""The rewrites of ONNX's own operators and types, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import trtbuild
from benchmarks.node_tests import fault_in
from tests import models
from tests.compiler.passes.legalise.onnx_models import CASES, NEWEST, integers
from tests.compiler.units import unit_of
from tests.models import noise
from trtbuild.artifact.backends import choose
from trtbuild.backend.builder import Builder
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.matching import explanation
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.passes.faults.table import faulty_nodes
from trtbuild.compiler.passes.legalise.types.ends import bind_carriers
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import UnrunnableError
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.dependence import analyse
from trtbuild.model.load import load_model
from trtbuild.options.build import BuildOptions
from trtbuild.shapes.ranges import Range

TOLERANCES = {"fp32": 3e-4, "fp16": 1e-2, "bf16": 5e-2}


@pytest.fixture(scope="module")
def parser():
    with Builder(choose("auto", find_gpu()), BuildOptions()) as builder:
        yield builder


def spanning(rows):
    low, high = (tuple(map(pick, zip(*rows, strict=True))) for pick in (min, max))
    return low, high, high


def compiled(path, feeds, parser, **options):
    """Run every pass for a stock plan."""
    normalise(model := load_model(path).ir)
    values = {
        name: Range(*spanning([feed[name].ravel().tolist() for feed in feeds]))
        for name in analyse(model.graph).shape_inputs
    }
    profile = {
        name: Range(*spanning([feed[name].shape for feed in feeds]), values.get(name))
        for name in feeds[0]
    }
    unit = unit_of(model, profile, plugins="none", **options)
    unit.backend, unit.is_bundle = parser.backend, False
    unit.lacks = lambda kind: support.lacks(parser, kind)
    return run_passes(unit)


def answers(case):
    try:
        original = Executor(load_model(case.save()).ir, literal=True)
    except UnrunnableError:
        if case.opset == NEWEST:
            pytest.skip("this ONNX Runtime is too old")
        raise
    return [(feed, original.run(feed)) for feed in case.feeds]


@pytest.mark.parametrize("name", CASES)
def test_it_parses_and_keeps_its_answers(name, parser):
    runs = answers(case := CASES[name])
    model = compiled(case.save(), case.feeds, parser, precision=case.precision).model
    rewritten = Executor(model, literal=True)
    for feed, expected in runs:
        results = rewritten.run(feed)
        assert fault_in(results, expected, TOLERANCES[case.precision]) is None
        assert [x.dtype for x in results.values()] == [x.dtype for x in expected.values()]
    bind_carriers(model.graph)
    assert parser.parse(model) is None
    assert not faulty_nodes(model, parser.backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_is_right_on_the_gpu(name):
    if name == "arithmetic_uint32" and onnxruntime.__version__ < "1.32":
        pytest.skip("this ONNX Runtime's Max of large int64 is wrong, so the check refuses it")
    runs = answers(case := CASES[name])
    # A plan cannot bind the upper half of uint64.
    engine, plugins = ("m.trtb", "auto") if "uint64" in name else ("m.engine", "none")
    manifest = trtbuild.build(
        case.save(), engine, data=case.feeds[:-1], precision=case.precision, plugins=plugins
    )
    assert "host" not in [segment.kind for segment in manifest.segments]
    with trtbuild.load(engine) as session:
        for feed, expected in runs:
            assert (
                fault_in(session.run(feed), expected, max(TOLERANCES[case.precision], 5e-3)) is None
            )


@pytest.mark.parametrize(
    ("engine", "kinds", "dtype"),
    [("m.engine", ["tensorrt"], "int32"), ("m.trtb", ["kernel", "tensorrt", "kernel"], "int16")],
)
def test_a_bundle_keeps_int16_at_its_ends_and_a_plan_says_that_it_cannot(
    engine, kinds, dtype, caplog
):
    path = models.save("(int16[N] x) => (int16[N] y) { y = Mul(x, x) }")
    manifest = trtbuild.build(path, engine, data=[integers("int16", 9)])
    assert [segment.kind for segment in manifest.segments] == kinds
    assert [spec.dtype for spec in (*manifest.inputs, *manifest.outputs)] == [dtype] * 2
    assert ("TensorRT has no int16" in caplog.text) == (dtype == "int32")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["m.engine", "m.trtb"])
def test_an_axis_that_the_profile_settled_is_enforced(engine):
    path = models.save("(float[3,3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    trtbuild.build(path, engine, data=[{"x": (x := noise(3, 3)), "axes": [1]}])
    with trtbuild.load(engine) as session:
        np.testing.assert_allclose(session(x=x, axes=[1])["y"].ravel(), x.sum(1), 1e-5)
        with pytest.raises(trtbuild.TrtbuildError, match="axes"):
            session(x=x, axes=[0])


@pytest.mark.parametrize(
    ("body", "left", "why"),
    [
        ("y = Squeeze(x)", "Squeeze", "1 for only part of the profile"),
        ("y = ReduceSum(x, axes)", "ReduceSum", None),
        ("y = DFT<axis=0>(x)", "DFT", "its length varies, and exceeds 4096"),
        ("s = SplitToSequence(x)  e = SequenceErase(s)  y = ConcatFromSequence<axis=0>(e)", "SequenceErase", "not known"),
        ("u = Cast<to=13>(x)  y = Clip(u, u)", "Clip", "uint64"),
    ],
)  # fmt: skip
def test_what_is_not_proved_is_left(body, left, why, parser):
    path = models.save(f"(float[N,2] x, int64[1] axes) => (y) {{ {body} }}")
    feeds = [{"x": noise(n, 2), "axes": np.array([axis])} for n, axis in ((1, 0), (5000, 1))]
    (node,) = compiled(path, feeds, parser).nodes(left)
    assert why in explanation(node) if why else node.inputs[1].is_graph_input()


def test_bytes_between_q_and_dq_are_left(parser):
    body = "q = QuantizeLinear(x, s, z)  t = Transpose(q)  y = DequantizeLinear(t, s, z)"
    path = models.save(f"(float[4,2] x) => (float[] y) {{ {body} }}", s=0.1, z=np.int8(0))
    assert not compiled(path, [{"x": noise(4, 2)}], parser).has("Cast")


def test_a_transform_stays_in_fp32(parser):
    case = CASES["spectrogram_fp16"]
    (product,) = compiled(case.save(), case.feeds, parser, precision="fp16").nodes("MatMul")
    assert product.outputs[0].dtype.name == "FLOAT"


def test_a_forward_layer_with_lengths_builds_in_fp16():
    case = CASES["lstm_forward_fp16"]
    manifest = trtbuild.build(case.save(), "m.engine", data=case.feeds, precision="fp16")
    assert any("just upcast" in fault for fault in manifest.avoided)


def test_a_scan_inside_an_if_is_collected():
    path = models.save("""(float[T,4] x, float[4] h, bool go) => (float[4] y) { y = If(go) <
        then_branch = a () => (p) { p = Scan<num_scan_inputs=1, body = s (u, v) => (w) { m = MatMul(u, k)  w = Add(m, v) }>(h, x) },
        else_branch = b () => (q) { q = Relu(h) }> }""", k=noise(4, 4))  # fmt: skip
    manifest = trtbuild.build(path, "m.trtb", data=[{"x": noise(3, 4), "h": noise(4), "go": True}])
    assert manifest.checked.samples == 1
