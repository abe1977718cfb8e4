"""What the convolutions' pass leaves of small graphs, with no builder."""

import numpy as np
import pytest

from tests import models
from tests.compiler.units import unit_of
from tests.models import noise, relative_error
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.compiler.unit import Unit
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.shapes.ranges import Range

WEIGHTS = {
    "w": noise(16, 16, 3, 3, scale=0.1), "b": noise(16), "g": np.abs(noise(16)) + 1, "row": noise(16, 1, 1),
    "deep": noise(16, 1, 3, 3, scale=0.3), "double": noise(32, 1, 3, 3), "fours": noise(16, 4, 3, 3, scale=0.2),
    "down": noise(6, 16, 1, 1), "up": noise(16, 6, 1, 1), "six": noise(6), "deep6": noise(6, 1, 3, 3),
    "same6": noise(6, 6, 1, 1), "first": noise(6, 16), "second": noise(6, 16, seed=1),
    "line": noise(16, 16, 3, scale=0.2), "long": noise(16, 1, 5), "column": noise(16, 1),
    "two": noise(16, 16, 2, 2), "odd": noise(16, 3, 4, 5), "uneven": np.float32([1, 1, 1.7, 0.6]),
    "zero": 0.0, "half": 0.5, "three": 3.0, "top": 6.0, "tall": [-1, 16, 1, 1],
    "flat": [0, 16, -1], "around": [0, 0, 0, 1, 0, 0, 2, 1], "all": [-1], "last": [1, 2, 3],
    "start": np.int64(0), "step": np.int64(1), "sixteen": np.int64(16),
    "order": np.arange(16).reshape(1, 16, 1, 1), "backwards": np.arange(16)[::-1].reshape(1, 16, 1, 1).copy(),
}  # fmt: skip
SMALL, LARGE = (1, 16, 8, 7), (3, 16, 9, 12)
VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Cast", "Slice"}


def compiled(body, rank=4, precision="fp16", plugins="conv", large=LARGE, **weights):
    """Fail if the answers change, and return the unit."""
    dims = "N,16,H,W"[: 2 * rank + 1].rstrip(",")
    path = models.save(f"(float[{dims}] x) => (float[] y) {{ {body} }}", **WEIGHTS, **weights)
    normalise(model := load_model(path).ir)
    feeds = [{"x": noise(*shape[:rank])} for shape in (SMALL, large)]
    expected = [*map(Executor(model, literal=True).run, feeds)]
    profile = {"x": Range(SMALL[:rank], large[:rank], large[:rank])}
    unit = run_passes(unit_of(model, profile, precision=precision, plugins=plugins, lacks=False))
    for got, want in zip(map(Executor(unit.model).run, feeds), expected, strict=True):
        assert got["y"].shape == want["y"].shape
        assert relative_error(got["y"], want["y"]) < unit.precision.tolerance / 4
    return unit


def work(unit):
    """Return its operators, less views and shapes, with what each convolution has taken in."""

    def told(node):
        own = operator_of(node)
        parts = (getattr(own, name, "none") for name in ("activation", "residual", "gate"))
        taken = (part for part in parts if part not in ("none", "identity"))
        return ":".join([node.op_type.removeprefix("Trtbuild"), *taken])

    nodes = (node for node in unit.model.graph if node.outputs[0] not in unit.shapes.contents)
    return " ".join(told(node) for node in nodes if node.op_type not in VIEWS)


DEPTHWISE = "Conv<group=16, pads=[1,1,1,1]>"
TO_LAST, TO_FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
SQUEEZE = "m = GlobalAveragePool(a)  c = Conv(m, down, six)  r = Relu(c)  e = Conv(r, up, b)"
STRIDED = (
    "m = GlobalAveragePool(a)  f = Reshape(m, all)  s = Shape(x)  n = Gather(s, start)  r = Range(start, n, step)"
    "  k = Mul(r, sixteen)  u = Unsqueeze(k, last)  i = Add(u, {})  t = Gather(f, i)  y = Conv(t, down)"
)
CASES = {
    f"d = {DEPTHWISE}(a, deep, b)  s = Add(d, three)  c = Clip(s, zero, top)  m = Mul(d, c)  h = Div(m, top)  y = Add(h, a)": "Conv:hard_swish:after",
    "d = Conv<group=16>(a, double)  y = Clip(d, zero, top)": "Conv:relu6",
    "p = Pad(a, around)  y = Conv<group=4, strides=[2,1], pads=[1,0,0,0]>(p, fours)": "Conv",
    "p = Pad(a, around, half)  y = Conv(p, w)": "Pad Conv",
    "r = Relu(a)  s = Add(r, a)  n = BatchNormalization(s, g, b, b, g)  y = Conv(n, w)": "Relu Add Mul Add Conv",
    "t = ConvTranspose<strides=[2,2]>(a, two, b)  n = BatchNormalization(t, g, b, b, g)  y = Relu(n)": "Conv:relu Transpose",
    "y = ConvTranspose<strides=[2,3], pads=[1,0,1,1], output_padding=[1,0]>(a, w)": "Conv Transpose",
    "y = ConvTranspose<strides=[3,1], pads=[0,2,1,0]>(a, odd)": "Conv Transpose",
    "p = Conv<strides=[2,2]>(a, w)  s = Shape(a)  r = Resize(p, , , s)  y = Add(a, r)": "Conv Interpolate",
    'y = Resize<mode="linear">(a, , uneven)': "Interpolate",
    "o = Conv(a, down)  d = Conv<group=6>(o, deep6)  h = HardSwish(d)  m = GlobalAveragePool(h)  c = Conv(m, same6)  e = Conv(c, same6)"
    "  t = Sigmoid(e)  s = Shape(d)  v = Expand(t, s)  u = Mul(h, v)  y = Conv(u, up)": "Conv ExcitedConv:hard_swish:sigmoid Conv",
    f"o = Add(a, a)  {SQUEEZE.replace('(a)', '(o)')}  s = HardSigmoid(e)  y = Mul(s, o)": "Add SqueezeExcite:relu:hard_sigmoid",
    "o = Softsign(a)  m = ReduceMean<axes=[2,3], keepdims=0>(o)  c = Gemm<transB=1>(m, first, six)  t = Sigmoid(c)  r = Mul(c, t)"
    "  p = MatMul(r, second)  e = Add(p, b)  s = Sigmoid(e)  v = Reshape(s, tall)  y = Mul(o, v)": "Softsign SqueezeExcite:silu:sigmoid",
    f"{SQUEEZE}  s = Sigmoid(e)  o = Mul(a, a)  y = Mul(o, s)": "GlobalPool Conv:relu Conv:sigmoid Mul Mul",
    f"{SQUEEZE}  s = Sigmoid(e)  o = Mul(a, s)  y = Add(o, m)": "GlobalPool Conv:relu Conv:sigmoid Mul Add",
    "o = Conv(a, down)  d = Conv<group=6, pads=[1,1,1,1]>(o, deep6)  s = Add(d, o)  m = GlobalAveragePool(s)  c = Conv(m, same6)"
    "  e = Conv(c, same6)  t = Sigmoid(e)  u = Mul(s, t)  y = Conv(u, up)": "Conv Conv:before SqueezeExcite:sigmoid Conv",
    f"t = {TO_LAST}(a)  n = Softmax<axis=-1>(t)  u = {TO_FIRST}(n)  m = Mul(u, row)  s = Add(m, a)  y = Conv(s, w)": "Softmax Mul Add Conv",
    f"s = Shape(a)  f = Reshape(a, flat)  t = Transpose<perm=[0,2,1]>(f)  n = Softmax<axis=-1>(t)"
    f"  u = Transpose<perm=[0,2,1]>(n)  i = Reshape(u, s)  y = {DEPTHWISE}(i, deep)": "Softmax Conv",
}  # fmt: skip


@pytest.mark.parametrize("body", CASES, ids=range(len(CASES)))
def test_a_region_keeps_one_layout(body):
    unit = compiled(f"a = Conv<pads=[1,1,1,1]>(x, w, b)  {body}")
    assert work(unit) == f"Transpose Conv {CASES[body]} Transpose"
    assert unit.report.layout_changes == 2


def test_sequences_are_convolved_as_images():
    unit = compiled(
        "c = Conv<pads=[2,0]>(x, line)  m = Mul(c, column)  a = HardSwish(m)  d = Conv<group=16, pads=[3,1]>(a, long, b)"
        "  s = Add(d, a)  p = MaxPool<kernel_shape=[2], strides=[2]>(s)  u = ConvTranspose<strides=[2], pads=[1,0]>(p, line)"
        "  y = Transpose<perm=[0,2,1]>(u)",
        rank=3,
    )
    assert work(unit) == "Transpose Conv:hard_swish Conv:before Pool Conv"


@pytest.mark.parametrize("seed", range(12))
def test_any_transposed_convolution_keeps_its_answers(seed):
    random = np.random.default_rng(seed)
    strides, window = random.integers(1, 4, 2), random.integers(2, 6, 2)
    more, pads = random.integers(strides), random.integers(np.tile(window, 2))
    attributes = f"strides={strides.tolist()}, pads={pads.tolist()}, output_padding={more.tolist()}"
    unit = compiled(f"y = ConvTranspose<{attributes}>(x, own)", own=noise(16, 3, *window))
    assert not unit.has("ConvTranspose")


def test_pooling_between_our_kernels_enters_nhwc():
    unit = compiled(
        "a = Conv(x, w)  s = Softmax<axis=2>(a)  p = MaxPool<kernel_shape=[2,2]>(s)  y = Conv(p, w)"
    )
    assert work(unit) == "Transpose Conv Transpose Softmax Transpose Pool Conv Transpose"


def test_a_detectors_head_needs_no_change_of_layout():
    unit = compiled(
        "a = Conv(x, w)  s = Shape(a)  n = Gather(s, batch)  p = Gather(s, pixels)  t = Concat<axis=0>(n, anchors, p)  r = Reshape(a, t)"
        "  y = Transpose<perm=[0,3,4,1,2]>(r)",
        batch=[0],
        pixels=[2, 3],
        anchors=[-1, 4],
    )
    assert work(unit) == "Transpose Conv"


def test_the_maximum_of_many_boxes_is_ours():
    unit = compiled(
        "a = Conv(x, wide)  m = ReduceMax<keepdims=0>(a)  y = Add(a, m)", wide=noise(128, 16, 1, 1)
    )
    assert "GlobalPool" in work(unit).split()


def test_a_pooled_vector_needs_no_change_of_layout():
    unit = compiled("a = Conv(x, w)  y = ReduceMax<axes=[-1,-2], keepdims=0>(a)")
    assert work(unit) == "Transpose Conv GlobalPool"


@pytest.mark.parametrize(("indices", "is_left"), [("order", False), ("backwards", True)])
def test_only_a_strided_copy_that_moves_nothing_is_dropped(indices, is_left):
    assert compiled(f"a = Conv(x, w)  {STRIDED.format(indices)}").has("Range") == is_left


def test_bf16_is_fused_too():
    unit = compiled(
        f"a = {DEPTHWISE}(x, deep)  {SQUEEZE}  s = Sigmoid(e)  y = Mul(a, s)", precision="bf16"
    )
    assert work(unit) == "Transpose ExcitedConv:sigmoid Transpose"


@pytest.mark.parametrize("is_hopper", [False, True])
def test_auto_chooses_ours_where_its_times_are_known(is_hopper, monkeypatch):
    monkeypatch.setattr(Unit, "is_estimable", is_hopper)
    unit = compiled(f"a = Conv(x, w)  y = {DEPTHWISE}(a, deep)", plugins="auto")
    assert [region.fused for region in unit.report.regions if region.family == "conv"] == [
        is_hopper
    ] * 2


def test_auto_keeps_a_long_signals_group_norm_in_its_region(monkeypatch):
    monkeypatch.setattr(Unit, "is_estimable", True)
    body = "a = Conv(x, line)  n = InstanceNormalization(a, g, b)  r = Relu(n)  y = Conv(r, line)"
    unit = compiled(body, 3, plugins="auto", large=(3, 16, 60000))
    assert work(unit) == "Chain Conv GroupNorm:relu Conv Chain"


@pytest.mark.parametrize(
    ("precision", "scale", "expected"),
    [("fp16", 1e-6, "Conv Mul Add"), ("fp16", 1e-2, "Conv:before"), ("bf16", 1e-6, "Conv:before")],
)
def test_a_layer_scale_is_folded_unless_the_weights_would_underflow(precision, scale, expected):
    body = "a = Conv(x, w)  c = Conv<pads=[1,1,1,1]>(a, w)  m = Mul(c, gamma)  y = Add(m, a)"
    unit = compiled(body, precision=precision, gamma=noise(16, 1, 1, scale=scale))
    assert work(unit) == f"Transpose Conv {expected} Transpose"
