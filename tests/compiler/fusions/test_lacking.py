"""The kernels for what TensorRT lacks, against ONNX Runtime, through their references."""

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.compiler.units import named, unit_of
from tests.lacking_models import MAKERS, case, one_node
from tests.plugins.test_operators import needs_plugins
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model


def fused(made):
    onnx.save(made.model, "model.onnx")
    normalise(model := load_model("model.onnx").ir)
    return run_passes(unit_of(model, backend=("tensorrt-rtx", "1.7")), named("fuse-lacking"))


def assert_answers(made, run, tolerance=1e-4):
    for feed, expected in zip(made.feeds, made.answers(), strict=True):
        results = run(feed)
        for name, want in expected.items():
            limit = tolerance * max(np.abs(want).max(initial=0), 1) * (want.dtype.kind == "f")
            np.testing.assert_allclose(results[name], want, 0, limit, strict=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", MAKERS)
def test_it_gives_onnx_runtimes_answers(kind, seed):
    unit = fused(made := case(kind, seed))
    assert [(region.fused, region.reason) for region in unit.report.regions] == [
        (True, "TensorRT cannot build it")
    ]
    assert_answers(made, Executor(unit.model).run)


def build(made, path="m.trtb", **options):
    onnx.save(made.model, "model.onnx")
    return trtbuild.build("model.onnx", path, data=made.feeds, **options)


@pytest.mark.parametrize(
    ("kind", "seed", "precision"),
    [(kind, n, ("fp32", "fp16", "bf16")[n % 3]) for n, kind in enumerate(MAKERS)],
)
def test_a_bundle_has_no_host_segment(kind, seed, precision):
    manifest = build(case(kind, seed), precision=precision)
    kinds = [segment.kind for segment in manifest.segments]
    assert kinds.count("kernel") == 1
    assert "host" not in kinds


BAD_INDICES = [("scatter", 0, 8), ("scatter", 1, -9), ("scatter", 2, 2**40), ("max_unpool", 0, -1)]


@pytest.mark.parametrize(("kind", "seed", "index"), BAD_INDICES)
def test_an_index_out_of_range_is_an_error(kind, seed, index):
    unit = fused(made := case(kind, seed))
    with pytest.raises(trtbuild.InputError, match=r"an index of a \w+ is out of range"):
        Executor(unit.model).run(made.feeds[0] | {"at": np.full_like(made.feeds[0]["at"], index)})


@pytest.mark.parametrize("seed", [1, 2, 4, 5])
def test_openmmlabs_convolution_runs_on_the_cpu_as_it_is(seed):
    onnx.save((made := case("deform", seed)).model, "model.onnx")
    assert_answers(made, Executor(load_model("model.onnx").ir).run)


def test_a_type_that_the_kernel_lacks_stays_on_the_host():
    feed = {"x": np.ones(3), "at": np.array([1, 1]), "u": np.ones(2)}
    manifest = build(one_node("ScatterElements", "x at u", [feed], reduction="add"))
    (reason,) = manifest.segments[0].reasons.values()
    assert "it is not fused, as TrtbuildScatterElements needs one of float32" in reason


def test_what_tensorrt_has_is_left_to_it():
    feed = {"x": models.noise(1, 2, 6, 6)}
    plain = one_node("Resize", "x _ scales", [feed], {"scales": np.float32([1, 1, 2, 2])})
    assert fused(plain).report.regions == []


@needs_plugins
@pytest.mark.parametrize("kind", ["compress", "deform", "antialias"])
def test_a_plan_gets_a_plugin(kind):
    assert build(case(kind, 2), "m.engine").has_plugins


def test_an_unpooling_may_move_at_near_ties():
    models.save(
        """(float[1,4,64,64] x) => (float[1,4,64,64] y) {
        c = Conv(x, w)  p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at) }""",
        w=models.noise(4, 4, 1, 1),
    )
    feeds = [models.noise(1, 4, 64, 64, seed=1)]
    manifest = trtbuild.build("model.onnx", "m.trtb", data=feeds, precision="bf16", tolerance=0.02)
    assert manifest.kept_in_fp32 == {}


def test_a_tensor_that_is_only_measured_makes_no_plan():
    """The sizes come from the shape of the uint8 input's copy in int32."""
    manifest = build(case("antialias", 4))
    assert [segment.operator for segment in manifest.segments] == ["TrtbuildResize"]
