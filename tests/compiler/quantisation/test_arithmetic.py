"""Levels, scales and the search, apart from any model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import models
from tests.models import noise
from trtbuild.compiler.quantisation.levels import level_type, scale_for, to_levels
from trtbuild.compiler.quantisation.placement import most_within
from trtbuild.compiler.quantisation.scales import clipping_point
from trtbuild.compiler.quantisation.simulation import relative_error
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.precisions import FP8, INT8
from trtbuild.shapes.calibration import Activation

BOTH = pytest.mark.parametrize("precision", [INT8, FP8], ids=lambda p: p.name)


@BOTH
def test_levels_are_those_of_quantize_linear_for_every_fp16_number(precision):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[np.isfinite(x)]
    model = models.save(
        "(float[N] x) => (float[N] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
        opset=19,
        s=1.0,
        z=np.zeros((), level_type(precision).numpy()),
    )
    expected = Executor(load_model(model).ir, literal=True).run({"x": x})["y"]
    np.testing.assert_array_equal(to_levels(x.copy(), precision), expected)


@BOTH
def test_a_scale_is_a_normal_fp16_number_that_clips_nothing(precision):
    largest = np.append(np.exp(noise(1000, scale=3.0)).clip(max=6e4), 0)
    scales = scale_for(largest, precision)
    assert (scales == scales.astype(np.float16)).all() and scales.min() == 2**-14
    assert (scales * precision.largest >= largest).all()
    assert (scales * precision.largest <= np.maximum(largest * 1.001, 2**-14 * 448)).all()


def squared_error(x, limit):
    scale = np.float32(limit / 127)
    return np.square(to_levels(x / scale, INT8) * scale - x).mean()


@pytest.mark.parametrize("shape", ["normal", "laplace", "rectified"])
def test_each_method_gives_what_it_is_named_for(shape):
    random = np.random.default_rng(0)
    x = (random.laplace if shape == "laplace" else random.normal)(size=(20_000, 16)).astype("f")
    x = np.maximum(x, 0) if shape == "rectified" else x
    seen, sizes = Activation.of(x, -1), np.abs(x[x != 0])
    limits = {m: clipping_point(m, seen, INT8) for m in ("max", "percentile", "least-squares")}
    assert limits["max"] == sizes.max()
    assert limits["percentile"] == pytest.approx(np.percentile(sizes, 99.99), rel=0.02)
    best = min(squared_error(x, limit) for limit in np.linspace(0.3, 1, 30) * sizes.max())
    assert squared_error(x, limits["least-squares"]) < 1.05 * best
    x[0, 0] = 8 * sizes.max()
    assert (
        np.percentile(sizes, 99)
        < clipping_point("entropy", Activation.of(x, -1), INT8)
        < x[0, 0] / 2
    )


@BOTH
@pytest.mark.parametrize("method", ["max", "percentile", "entropy", "least-squares"])
@pytest.mark.parametrize("level", [0, 3])
def test_a_tensor_that_never_varies_is_not_clipped(precision, method, level):
    seen = Activation.of(np.full((4, 16), level, np.float32), -1)
    assert clipping_point(method, seen, precision) == pytest.approx(level, rel=0.02)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.floats(0, 1) | st.just(np.inf), min_size=1, max_size=60),
    st.floats(0, 2),
    st.floats(0.2, 5),
    st.sampled_from([1, 2, 4]),
)
def test_the_search_ends_on_a_choice_measured_to_be_within_the_budget(harms, allowed, bias, power):
    harms, tried = sorted(harms), []

    def measure(count):
        tried.append(count)
        return bias * np.sum(np.power(harms[:count], power)) ** (1 / power)

    if (of_all := measure(len(harms))) > allowed:
        count, error = most_within(allowed, harms, of_all, measure)
        assert len(tried) <= 11 and len(set(tried)) == len(tried)
        assert error == measure(count) <= allowed
        assert count or measure(1) > allowed
        assert power != 2 or error > 0.9 * allowed or measure(count + 1) > allowed * (1 - 1e-9)


def test_an_offset_does_not_hide_an_error_and_nan_is_beyond_any_budget():
    wanted, off = noise(1000).astype("d"), noise(1000, seed=1, scale=0.1)
    assert relative_error([wanted + off - 10], [wanted - 10]) == pytest.approx(0.1, rel=0.1)
    assert relative_error([wanted * np.nan], [wanted]) == np.inf
    assert relative_error([wanted[1:]], [wanted]) == np.inf
