import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.compiler.analysis.dry_run import DryRun
from trtbuild.compiler.normalise import normalise
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Point, Range


def shapes(low, opt, high):
    return f"--min-shapes {low} --opt-shapes {opt} --max-shapes {high}"


@pytest.fixture
def refused(cli):
    """Builds over an earlier engine, which must survive."""

    def run(flags="", status=2):
        Path("m.engine").write_text("old engine")
        Path("m.engine.json").write_text("old manifest")
        before = sorted(Path().iterdir())
        result = cli(f"build model.onnx -o m.engine {flags}", status=status)
        assert Path("m.engine").read_text() == "old engine"
        assert Path("m.engine.json").read_text() == "old manifest"
        assert sorted(Path().iterdir()) == before
        assert "hint: " in result.stderr
        return result.stderr

    return run


def test_a_reshape_that_fixes_the_batch(refused):
    models.save("(float[N,4] x) => (float[1,2,2] y) { [squash] y = Reshape(x, to) }", to=[1, 2, 2])
    error = refused(shapes("x:1x4", "x:1x4", "x:6x4"))
    assert "max shape does not run: x = 6x4" in error
    assert "squash (Reshape)" in error
    assert "axis 0 of x works up to 1" in error


def test_dynamic_axes_with_no_shapes(refused):
    models.relu()
    assert "trtbuild collect model.onnx DATA" in refused()


def test_a_static_model_needs_no_shapes():
    model = models.save("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }")
    assert trtbuild.build(model, "m.plan").profiles == [{"x": Range.exactly((2, 3))}]


def test_a_named_dim_is_carried_over(cli):
    models.lengths()
    cli("build model.onnx -o m.engine " + shapes("a:1x2", "a:3x4", "a:5x6"))
    profile = json.loads(cli("inspect m.engine --json").stdout)["profiles"][0]
    assert profile["len"] == {"min": [1], "opt": [3], "max": [5]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            shapes("a:1x2,len:1", "a:3x4,len:3", "a:5x6,len:4"),
            "at max: the axes named 'B' disagree",
        ),
        ("--opt-shapes a:1x2,lem:1", "did you mean 'len'?"),
        (shapes("a:4x2", "a:3x4", "a:5x6"), "axis 0 of a has min 4, opt 3 and max 5"),
        ("--opt-shapes a:1x2x3", "it has 3 axes, and the model takes 2"),
        ("--opt-shapes a:-1x2", "min -1"),
        ("--min-shapes a:1x2 --max-shapes a:3x4", "a is not in --opt-shapes"),
        ("--opt-shapes a:1x2 --ranges r.pbtxt", "more than one way"),
        ("--ranges absent.pbtxt", "cannot read absent.pbtxt"),
    ],
)
def test_shapes_that_make_no_profile(refused, flags, words):
    models.lengths()
    assert words in refused(flags)


def test_a_shape_tensors_values_go_into_the_profile():
    feeds = [{"x": noise(1, 3), "size": np.array([n, 3])} for n in (2, 5, 9)]
    collected = trtbuild.build(models.expand(), "m.engine", data=feeds).profiles
    assert collected[0]["size"].values == Range((2, 3), (5, 3), (9, 3))
    given = {"min_shapes": "size:2x3", "opt_shapes": "size:5x3", "max_shapes": {"size": (9, 3)}}
    assert trtbuild.build("model.onnx", "m.engine", **given).profiles == collected


@pytest.mark.parametrize(("opt", "high"), [(2000, 4000), (960, 970)])
def test_topk_above_the_min(refused, opt, high):
    models.save("(float[1,N] x) => (float[1,1000] y) { y, i = TopK(x, k) }", k=[1000])
    error = refused(shapes("x:1x950", f"x:1x{opt}", f"x:1x{high}"))
    assert "min shape does not run" in error
    assert "axis 1 of x works down to 1000" in error or "axis 1 of x works at 1000" in error


def test_positions_beyond_their_table(refused):
    models.save(
        """(int64[B,S] ids) => (float[B,S,4] y) {
        z = Equal(ids, ids)  ones = Cast<to=7>(z)  at = CumSum(ones, axis)  y = Gather(table, at)
    }""",
        axis=1,
        table=noise(513, 4),
    )
    assert "axis 1 of ids works up to 512" in refused(shapes("ids:1x1", "ids:2x8", "ids:9x4096"))


def test_an_image_too_small_for_its_pooling(refused):
    models.convnet()
    assert "works down to 3" in refused(shapes("x:1x3x1x1", "x:1x3x8x8", "x:1x3x9x9"))


def test_axes_that_the_samples_show_to_differ_are_set_apart(caplog):
    model = models.save("(float[S] a, float[S] b) => (float[T] y) { y = Concat<axis=0>(a, b) }")
    feeds = [{"a": noise(1), "b": noise(4)}, {"a": noise(4), "b": noise(1)}]
    first, second = trtbuild.build(model, "m.engine", data=feeds).inputs
    assert first.shape != second.shape
    assert "set apart" in caplog.text


def test_only_the_records_in_use_must_be_valid():
    model = models.save("(float[N] x, float s) => (float[N] y) { y = Mul(x, s) }")
    Path("r.pbtxt").write_text("""
        shape_range_info { name: "junk" min_shape: [-5, 2] max_shape: 0 }
        shape_range_info { name: "s" min_shape: 1 max_shape: 1 opt_shape: 1 }
        shape_range_info { name: "x" min_shape: 1 max_shape: 9 opt_shape: 4 min_value: -7 }""")
    profile = trtbuild.build(model, "m.engine", ranges="r.pbtxt").profiles[0]
    assert profile == {"x": Range((1,), (4,), (9,)), "s": Range.exactly(())}


@given(st.integers(1, 24), st.integers(1, 24))
def test_the_dry_run_agrees_with_a_real_one(height, width):
    path = models.save(
        """(float[1,2,H,W] x) => (float[1,2,A,B] y) {
        c = Conv(x, w)  p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c)
        r = Resize(p, , scales)  y = Concat<axis=1>(r, c)
    }""",
        w=noise(2, 2, 3, 3),
        scales=np.float32([1, 1, 2, 2]),
    )
    model = load_model(path).ir
    normalise(model)
    trace = DryRun(model).trace(Point({"x": (1, 2, height, width)}))
    try:
        real = trtbuild.load(path).run(noise(1, 2, height, width))["y"].shape
    except trtbuild.InputError:
        real = None
    assert (None if trace.fault else trace.shapes[model.graph.outputs[0]]) == real
