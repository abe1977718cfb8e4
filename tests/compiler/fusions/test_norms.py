import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.units import named, unit_of
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.shapes.ranges import Range

WEIGHTS = {
    "g": noise(40, seed=1), "b": noise(40, seed=2), "eps": 1e-2, "one": 1.0, "two": 2.0, "zero": 0.0,
    "half": -0.5, "width": 40.0, "fewer": 39.0, "column": noise(6, 1, seed=3), "plane": noise(6, 40),
    "last": [-1], "first": [1], "naught": [0], "words": noise(50, 40, seed=4), "n0": 0, "n1": 1,
    "n2": 2, "places": noise(12, 40, seed=5), "kinds": noise(2, 40, seed=6), "flat": [-1, 40],
    "counting": np.arange(12)[None], "zeros": np.zeros((1, 12), np.int64), "thirds": [0, 3, -1],
    "g3": noise(3, seed=7), "b3": noise(3, seed=8), "g6": noise(6, seed=9), "b6": noise(6),
    "nothing": np.zeros(40, np.float32), "skewed": [0, 4, -1], "g4": noise(4), "backwards": np.arange(12)[None, ::-1].copy(),
}  # fmt: skip
X = "float[N,6,40] x"
IDS = "int64[N,S] ids"


def feed_of(inputs, batch=3, length=6):
    random, feed = np.random.default_rng(batch), {}
    for declared in inputs.split(", "):
        kind, name = declared.split()
        sizes = {"N": batch, "S": length, "M": 1}
        shape = [sizes.get(n) or int(n) for n in kind[:-1].split("[")[1].split(",")]
        floats = noise(*shape, seed=len(feed)) + 1
        feed[name] = floats if kind.startswith("float") else random.integers(-2, 2, shape)
    return feed


def fused(body, inputs=X, outputs="y", opset=17, fp16=False, magnitudes=None, **options):
    """Run the passes, fail if the answers change, and return the unit."""
    ends = ", ".join(f"float[] {name}" for name in outputs.split())
    path = models.save(f"({inputs}) => ({ends}) {{ {body} }}", opset=opset, **WEIGHTS)
    model, feeds = load_model(path).ir, [feed_of(inputs, 1, 1), feed_of(inputs, 3, 9)]
    for value in model.graph.outputs:
        value.shape = None
    normalise(model)
    expected = [*map(Executor(model, literal=True).run, feeds)]
    profile = {k: Range(feeds[0][k].shape, *[feeds[1][k].shape] * 2) for k in feeds[0]}
    precision = "fp16" if fp16 else "fp32"
    unit = unit_of(model, profile, precision=precision, **{"plugins": "norm"} | options)
    unit.magnitudes = magnitudes
    run_passes(unit, named("resolve-names", "fuse-norms", "downcast", "fuse-norm-inputs"))
    run = Executor(unit.model, literal=True).run
    for feed, wanted in zip(feeds, expected, strict=True):
        for name, array in run(feed).items():
            assert (array.shape, array.dtype) == (wanted[name].shape, wanted[name].dtype)
            assert models.relative_error(array, wanted[name]) < (3e-3 if fp16 else 1e-5)
    return unit


def kinds(unit):
    return " ".join(node.op_type.removeprefix("Trtbuild") for node in unit.model.graph)


def ours(unit):
    return [*filter(None, map(operator_of, unit.model.graph))]


MEAN = "ReduceMean<axes=[-1]>"
CENTRED = f"m = {MEAN}(x)  d = Sub(x, m)  q = Pow(d, two)  v = {MEAN}(q)  e = Add(v, eps)"
SQUARES = f"q = Mul(x, x)  v = {MEAN}(q)  e = Add(eps, v)"
LAYER_NORM = "LayerNormalization<epsilon=0.01>"
SPELLINGS = {
    "whole": f"y = {LAYER_NORM}(x, g, b)",
    "whole, and scaled": f"n = {LAYER_NORM}(x, g, b)  s = Mul(n, two)  y = Sub(b, s)",
    "PyTorch": f"{CENTRED} s = Sqrt(e)  n = Div(d, s)  p = Mul(n, g)  y = Add(b, p)",
    "no affine": f"{CENTRED} r = Pow(e, half)  y = Mul(r, d)",
    "Keras": f"""{CENTRED} s = Sqrt(e)  r = Reciprocal(s)  k = Mul(r, g)  a = Mul(x, k)
        c = Mul(m, k)  t = Sub(b, c)  y = Add(a, t)""",
    "Flax": f"""q = Mul(x, x)  mq = {MEAN}(q)  m = {MEAN}(x)  mm = Mul(m, m)  v = Sub(mq, mm)
        p = Max(zero, v)  e = Add(p, eps)  s = Sqrt(e)  d = Sub(x, m)  y = Div(d, s)""",
    "unbiased": f"""m = {MEAN}(x)  d = Sub(x, m)  t = ReduceSumSquare<axes=[2]>(d)  v = Div(t, fewer)
        e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s)""",
    "rms Llama": f"{SQUARES} s = Sqrt(e)  r = Reciprocal(s)  n = Mul(x, r)  y = Mul(g, n)",
    "rms Gemma": f"{SQUARES} s = Sqrt(e)  n = Div(x, s)  w = Add(one, g)  y = Mul(n, w)",
    "rms T5": f"""c = Cast<to=1>(x)  q = Pow(c, n2)  v = {MEAN}(q)  e = Add(v, eps)  s = Sqrt(e)
        r = Div(one, s)  n = Mul(x, r)  k = Cast<to=1>(n)  y = Mul(g, k)""",
    "rms by a sum": """q = Mul(x, x)  t = ReduceSum<keepdims=0>(q, last)  u = Unsqueeze(t, last)
        v = Div(u, width)  e = Add(v, eps)  r = Pow(e, half)  y = Mul(x, r)""",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_norm(name):
    unit = fused(SPELLINGS[name])
    assert (kinds(unit), ours(unit)[0].centred) == ("Norm", not name.startswith("rms"))


def test_rms_normalization():
    assert kinds(fused("y = RMSNormalization(x, g)", opset=23)) == "Norm"


@pytest.mark.parametrize(
    "body",
    [
        f"{CENTRED} s = Sqrt(e)  y = Div(x, s)",
        f"{CENTRED} y = Div(d, e)",
        f"{CENTRED} s = Sqrt(v)  t = Add(s, eps)  y = Div(d, t)",
        f"{SQUARES} s = Sqrt(e)  y = Mul(x, s)",
        f"{SQUARES} m = {MEAN}(x)  d = Sub(x, m)  s = Sqrt(e)  y = Div(d, s)",
        f"w = Mul(x, g)  q = Mul(w, w)  v = {MEAN}(q)  s = Sqrt(v)  y = Div(x, s)",
        f"{SQUARES} s = Sqrt(e)  i = Cast<to=6>(s)  f = Cast<to=1>(i)  t = Add(f, one)  y = Div(x, t)",
    ],
)
def test_what_only_resembles_a_norm_is_left(body):
    assert ours(fused(body)) == []


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"n = {LAYER_NORM}(x, g)  y = Mul(n, column)", "Norm Mul"),
        ("y = LayerNormalization<axis=1>(x, plane)", "Reshape Norm Reshape"),
        (
            f"{CENTRED.replace('[-1]', '[1]')} s = Sqrt(e)  n = Div(d, s)  y = Mul(n, column)",
            "Transpose Norm Transpose",
        ),
        (f"{CENTRED.replace('[-1]', '[1]', 1)} s = Sqrt(e)  y = Div(d, s)", "ReduceMean Sub Norm"),
        (f"n = {LAYER_NORM}(x, g)  t = Mul(n, g)  y = Add(n, t)", "Norm Mul Add"),
        (f"n = {LAYER_NORM}(x, g)  y = {LAYER_NORM}(n, b)", "Norm Norm"),
    ],
)
def test_other_axes_and_neighbours(body, left):
    assert kinds(fused(body)) == left


def test_a_norm_that_is_left_says_why():
    (choice,) = fused(f"y = {LAYER_NORM}(x, w)", f"{X}, float[40] w").report.regions
    assert not choice.fused
    assert "not constant" in choice.reason
    (choice,) = fused(SPELLINGS["PyTorch"], keep_fp32=["v"]).report.regions
    assert (choice.fused, choice.reason) == (False, "part of it is named for FP32")
    assert ours(fused(SPELLINGS["PyTorch"], plugins="auto")) == []


REGROUPED = "r = Reshape(x, {})  i = InstanceNormalization(r, {})  s = Shape(x)  n = Reshape(i, s)"


@pytest.mark.parametrize(
    ("body", "groups", "left"),
    [
        ("y = GroupNormalization<num_groups=2>(x, g6, b6)", 2, ""),
        ("n = InstanceNormalization(x, g6, b6)  y = Mul(n, g)", 6, " Mul"),
        (REGROUPED.format("thirds", "g3, b3") + " p = Mul(column, n)  y = Add(p, two)", 3, ""),
    ],
)
def test_group_norms(body, groups, left):
    unit = fused(body, opset=21)
    assert (kinds(unit), ours(unit)[0].groups) == (f"Transpose GroupNorm Transpose{left}", groups)


def test_groups_that_split_a_channel_are_normalised_as_they_are_shaped():
    unit = fused(REGROUPED.format("skewed", "g4, g4") + " y = Relu(n)")
    assert kinds(unit) == "Reshape Transpose GroupNorm Transpose Shape Reshape Relu"


@pytest.mark.parametrize("other", ["N,6,40", "M,1,40", "40"])
@pytest.mark.parametrize("outputs", ["y", "y s"])
def test_a_residual_and_the_casts_are_taken_in(other, outputs):
    body = f"s = Add(r, x)  n = {LAYER_NORM}(s, g, b)  a = Relu(n)  y = Reshape(a, flat)"
    unit = fused(body, f"{X}, float[{other}] r", outputs, fp16=True)
    assert kinds(unit) == "Norm Reshape" + " Cast" * ("s" in outputs)
    assert (ours(unit)[0].activation, ours(unit)[0].to) == ("relu", "float32")


@pytest.mark.parametrize(("outputs", "left"), [("y", ""), ("y v", " Reshape Cast")])
def test_views_part_a_norm_from_nothing(outputs, left):
    body = f"""s = Add(r, x)  v = Reshape(s, flat)  n = {LAYER_NORM}(v, g, b)
        u = Unsqueeze(n, naught)  y = Relu(u)"""
    unit = fused(body, f"{X}, float[N,6,40] r", outputs, fp16=True)
    assert sorted(kinds(unit).split()) == sorted(f"Norm Reshape Unsqueeze{left}".split())


def test_a_residual_stream_that_overflows_stays_in_fp32_around_fp16_products():
    body = f"""t = Transpose<perm=[0,2,1]>(x)  p = MatMul(t, plane)  s = Add(p, r)
        n = {LAYER_NORM}(s, g)  y = MatMul(n, g)"""
    unit = fused(body, f"{X}, float[N,40,40] r", "y s", fp16=True, magnitudes={"s": 1e5})
    (node,) = unit.nodes("trtbuild.TrtbuildNorm")
    types = [value.dtype.short_name() for value in (*node.inputs[:2], *node.outputs)]
    assert types == ["f16", "f32", "f16", "f32"]


LENGTH = "w = Gather(words, ids)  shape = Shape(w)  length = Gather(shape, n1)  end = Unsqueeze(length, naught)"  # fmt: skip
NORMED = f"s = Add(w, p)  y = {LAYER_NORM}(s, g, b)"
POSITIONS = {
    "Range": "at = Range(n0, length, n1)  u = Unsqueeze(at, naught)  p = Gather(places, u)",
    "offset": "at = Range(n0, length, n1)  u = Add(at, n2)  p = Gather(places, u)",
    "ids cut": "u = Slice(backwards, naught, end, first)  p = Gather(places, u)",
    "BART": """one_each = Gather<axis=2>(w, n0)  both = Shape(one_each)  count = Gather(both, n1)
        at = Range(n0, count, n1)  u = Add(at, n2)  p = Gather(places, u)""",
    "table cut": "p = Slice(places, naught, end, naught)",
    "BERT": """u = Slice(counting, naught, end, first)  at = Gather(places, u)  both = Shape(ids)
        z = GatherElements<axis=1>(zeros, u)  all = Expand(z, both)  k = Gather(kinds, all)
        p = Add(at, k)""",
}


@pytest.mark.parametrize("name", POSITIONS)
def test_positions_need_no_ids(name):
    unit = fused(f"{LENGTH} {POSITIONS[name]} {NORMED}", IDS, fp16=True)
    assert (kinds(unit), ours(unit)[0].by_position) == ("Embedding", True)


def test_one_row_for_every_position_is_stored_once():
    kinds_alone = "z = Slice(zeros, naught, end, first)  p = Gather(kinds, z)"
    (node,) = fused(f"{LENGTH} {kinds_alone} {NORMED}", IDS).model.graph
    assert node.inputs[2].shape == (40,)


def test_positions_that_depend_on_the_length_are_looked_up():
    unit = fused(
        f"{LENGTH} down = Neg(n1)  u = Range(length, n0, down)  p = Gather(places, u) {NORMED}", IDS
    )
    assert (ours(unit)[0].gains, ours(unit)[0].by_position) == ((1, 1), False)
    assert "words" not in [node.inputs[0].name for node in unit.nodes("Gather")]


def test_lookups_that_broadcast_with_and_without_a_norm():
    inputs = f"{IDS}, int64[1,S] at, int64[N,1] kind"
    body = """u = Gather(words, ids)  w = Mul(u, two)  p = Gather(places, at)  k = Gather(kinds, kind)
        t = Add(p, k)  s = Add(w, t)"""
    for more, outputs in (("", "s"), (f"y = {LAYER_NORM}(s, g)", "y s")):
        unit = fused(f"{body} {more}", inputs, outputs)
        assert (kinds(unit), ours(unit)[0].gains) == ("Embedding", (2, 1, 1))


def test_an_id_or_a_length_out_of_range_is_an_error():
    run = Executor(fused(f"{LENGTH} {POSITIONS['Range']} {NORMED}", IDS).model).run
    with pytest.raises(trtbuild.InputError, match="out of range for its embedding table"):
        run({"ids": np.array([[3, 50]])})
    with pytest.raises(trtbuild.InputError, match="no more positions than its table has"):
        run({"ids": np.zeros((1, 10), np.int64)})


@pytest.mark.full
def test_a_bundle_of_an_embedding_is_one_kernel():
    body = f"{LENGTH} {POSITIONS['BERT']} {NORMED}"
    model = models.save(f"({IDS}) => (float[N,S,40] y) {{ {body} }}", **WEIGHTS)
    feeds = [feed_of(IDS, 1, 2), feed_of(IDS, 3, 9)]
    manifest = trtbuild.build(model, "m.trtb", data=feeds, precision="fp16", plugins="norm")
    assert [segment.operator for segment in manifest.segments] == ["TrtbuildEmbedding"]
    assert manifest.checked.dropped == []


def test_a_norm_whose_scale_is_still_zero():
    body = f"n = {LAYER_NORM}(x, nothing, b)  y = Add(n, x)"
    assert kinds(fused(body)) == "Norm Add"
