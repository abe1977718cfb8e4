"""Outputs and samples that would hide the error of quantising."""

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.quantisation.test_builds import build, error_on, reasons
from tests.models import noise
from tests.quantised_models import mlp, rows
from trtbuild.shapes.calibration import Kept


def loud_channel(ending, **constants):
    """`g` is ruined by INT8 without smoothing, and `h` is not."""
    gains = np.ones(32, np.float32)
    gains[5] = 300
    models.save(
        f"(float[N,32] x) => (float[N,K] y) {{ h = MatMul(x, w)  r = Relu(h)  g = MatMul(r, v)  {ending} }}",
        w=noise(32, 32, seed=1, scale=0.2) * gains,
        v=noise(32, 32, seed=2, scale=0.2) / gains[:, None],
        **constants,
    )


@pytest.mark.parametrize(
    ("ending", "constants"),
    [
        ("y = Where(keep, g, fill)", {"keep": np.arange(32) < 24, "fill": -1e4}),
        ("s = Sigmoid(g)  y = Concat<axis=1>(h, s)", {}),
        ("y = Add(g, offsets)", {"offsets": noise(32, scale=100)}),
        ("y = Pad(g, pads, fill)", {"pads": np.int64([0, 0, 0, 4]), "fill": -1e4}),
    ],
)
def test_values_of_another_scale_in_an_output_do_not_hide_an_error(ending, constants):
    loud_channel(ending, **constants)
    assert "error budget" in reasons(build(rows(), smoothing=False))["g"]


def scaled(feeds, is_loud):
    return [{"x": feed["x"] * (300 if is_loud(n) else 1)} for n, feed in enumerate(feeds)]


def one_product():
    models.save("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=noise(32, 32))


def test_a_few_loud_samples_do_not_hide_the_error_of_the_rest():
    one_product()
    assert build(scaled(rows(64), lambda n: n % 4 == 0), calib_method="max").share == 0


def test_a_rare_sample_beyond_the_tolerance_is_named_and_most_are_an_error(caplog):
    one_product()
    loud, options = scaled(rows(), lambda n: True), {"precision": "int8"}
    mixed = [*loud[:2], *rows(1)]
    checked = trtbuild.build(
        "model.onnx", "m.engine", data=loud, verify_data=mixed, **options
    ).checked
    assert checked.tolerance == 0.2 < checked.cpu_error and "is above 0.2" in caplog.text
    assert "quantising moves further" in checked.unchecked[0]
    with pytest.raises(trtbuild.CheckError, match="quantised graph does not give"):
        trtbuild.build("model.onnx", "m.engine", data=loud, verify_data=rows(3), **options)


def test_fp16_holds_a_held_out_sample():
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  s = Mul(h, h)  y = Sqrt(s) }"
    models.save(text, w=noise(32, 32, scale=0.2))
    loud = min(scaled(rows(200), lambda n: True), key=lambda feed: Kept.of(feed).digest)
    build([*rows(), loud], no_check=True)
    assert error_on([loud]) < 0.1


def test_repeated_and_empty_samples_do_not_take_the_place_of_held_out_ones(caplog):
    mlp()
    lowest = min(rows(), key=lambda feed: Kept.of(feed).digest)
    done = build([*rows(), *[lowest] * 30, {"x": noise(0, 32)}])
    assert (done.calibrated, done.held_out) == (12, 4) and "give more" not in caplog.text
    assert build(rows(8)).held_out == 2 and "only 2 of the samples" in caplog.text


def test_a_profile_of_another_batch_is_checked_all_the_same():
    trtbuild.collect(mlp(), rows(), "r.pbtxt", calibrate=True)
    with pytest.raises(trtbuild.CheckError, match="quantised graph does not give"):
        build(None, calib="r.pbtxt", opt_shapes="x:32x32", tolerance=0.003)
