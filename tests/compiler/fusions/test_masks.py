from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.compiler.units import named, unit_of
from tests.mask_models import CONDITIONS, LEVELS, LOWEST, USES, feed, masked
from tests.models import heavy_types, noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.model.save import save_model
from trtbuild.shapes.ranges import Range

FEEDS = [feed(1, 1), feed(13, 13), feed(24, 24), feed(1, 17), feed(7, 20)]
PROFILE = {name: Range(*(FEEDS[corner][name].shape for corner in range(3))) for name in FEEDS[0]}
TYPES = {"float16": ("fp16", 5e-3), "bfloat16": ("bf16", 4e-2)}
steps = st.tuples(*map(st.sampled_from, (list(CONDITIONS), list(USES), LEVELS)))


def rewritten(path, *, fuses, dtype=None, feeds=FEEDS):
    """Check the rewritten graph's answers, row by row, and return our operators in it."""
    model = load_model(path).ir
    normalise(model)
    precision, tolerance = TYPES.get(dtype, ("fp32", 3e-3))  # FP32 rounds a score beside -1e4.
    unit = unit_of(model, PROFILE, precision=precision, plugins="attention" if fuses else "none")
    unit.magnitudes = dtype and trtbuild.collect(path, FEEDS[1]).statistics.magnitudes
    model = run_passes(
        unit, named("simplify", "fuse-attention", "respell-attention", "downcast")
    ).model
    save_model(model, Path("new.onnx"))
    with trtbuild.load(path) as old, trtbuild.load("new.onnx") as new:
        for one in feeds:
            np.testing.assert_allclose(new.run(one)["y"], old.run(one)["y"], 0, tolerance * 2)
    return [operator for node in model.graph if (operator := operator_of(node))]


def gives_nan():
    """Then so do its collected magnitudes, which keeps those nodes in FP32."""
    return np.isnan(trtbuild.load("model.onnx").run(FEEDS[1])["y"]).any()


@settings(max_examples=120)
@given(st.lists(steps, min_size=1, max_size=3), st.booleans(), st.sampled_from(list(TYPES)))
def test_any_mask_keeps_its_answers_and_no_fp32_in_a_stock_plan(parts, guard, dtype):
    rewritten(masked(parts, guard=guard), fuses=False, dtype=dtype)
    assert heavy_types("new.onnx") == {dtype} or gives_nan()


@settings(max_examples=120)
@given(st.lists(steps, min_size=1, max_size=3), st.booleans(), st.sampled_from([None, *TYPES]))
def test_any_mask_keeps_its_answers_in_our_operator(parts, guard, dtype):
    found = rewritten(masked(parts, guard=guard), fuses=True, dtype=dtype)
    assert found or -1e4 in [level for _, _, level in parts]  # Which may replace the scores.
    assert heavy_types("new.onnx") == {dtype or "float32"} or gives_nan()


@pytest.mark.parametrize("use", ["where", "masked_fill", "added", "one minus", "subtracted", "log"])
@pytest.mark.parametrize(
    ("condition", "wanted"),
    [
        ("padding", {"padded": True}),
        ("expanded", {"padded": True}),
        ("causal", {"causal": True}),
        ("tril", {"causal": True}),
        ("cached", {"causal": True, "bottom_right": True}),
        ("window", {"causal": True, "left_window": 4}),
        ("local", {"left_window": 5, "right_window": 5}),
        ("causal padding", {"causal": True, "padded": True}),
        ("either", {"causal": True, "padded": True}),
        ("stripes", {"mask": "add"}),
        ("prefix", {"mask": "add"}),
    ],
)
def test_bands_and_padding_reach_the_kernel_as_flags_and_a_vector(condition, wanted, use):
    (found,) = rewritten(masked([(condition, use, LOWEST)]), fuses=True)
    plain = {"mask": "none", "causal": False, "left_window": -1, "right_window": -1}
    for name, value in (plain | wanted).items():
        assert getattr(found, name) == value


def test_a_triangle_at_the_corners_of_the_profile_is_not_taken_for_one_everywhere():
    """At min, opt and max the queries are as many as the keys, and between them they are not."""
    for condition in ("cached", "table"):
        (found,) = rewritten(masked([(condition, "where", -np.inf)]), fuses=True)
        assert found.bottom_right or not found.causal


@pytest.mark.parametrize("fuses", [False, True])
def test_a_mask_of_counts_other_than_0_and_1(fuses):
    odd = FEEDS[1] | {"pad": FEEDS[1]["pad"] * np.arange(13) % 3}
    rewritten(masked([("padding", "counts", LOWEST)]), fuses=fuses, dtype="float16", feeds=[odd])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("shape", ["B,2,S,16", "B,S,32"])
def test_onnxs_own_node_with_a_float_mask(shape, precision):
    heads = "<q_num_heads=2, kv_num_heads=2>" if shape == "B,S,32" else ""
    path = models.save(
        f"(float[{shape}] x, float[B,1,S,S] m) => (float[{shape}] y) {{ y = Attention{heads}(x, x, x, m) }}",
        opset=23,
    )
    x = noise(5, 13, 32) if heads else noise(5, 2, 13, 16)
    feeds = [{"x": x, "m": np.maximum(FEEDS[1]["given"], -1e30)}]
    manifest = trtbuild.build(path, "m.engine", data=feeds, precision=precision, save_onnx="m.onnx")
    assert trtbuild.verify("m.onnx", feeds, model=path)
    assert manifest.fp32_share == 0


def test_scores_that_overflow_fp16_stay_in_fp32_with_their_mask():
    feeds = [one | {"q": one["q"] * 300, "k": one["k"] * 300} for one in FEEDS[1:3]]
    path = masked([("causal padding", "added", LOWEST)])
    manifest = trtbuild.build(path, "m.engine", data=feeds, precision="fp16", save_onnx="m.onnx")
    assert trtbuild.verify("m.onnx", feeds, model=path)
    assert manifest.fp32_share >= 0.5
