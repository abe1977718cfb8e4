"""Symbolic sizes and their bounds, against real runs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import models
from tests.models import noise
from trtbuild.calibration.probe import Probe
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.normalise import normalise
from trtbuild.model.load import load_model
from trtbuild.shapes import intervals, symbolic
from trtbuild.shapes.ranges import Range
from trtbuild.shapes.symbolic import Expr, apply

H, W = Expr("dim", "x", 0), Expr("dim", "x", 1)
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // intervals.maximum(b, 1),
    intervals.minimum,
    intervals.maximum,
    lambda a, b: intervals.where(intervals.less(a, b), a + 1, b),
    lambda a, b: intervals.equal(a, b),
    lambda a, b: apply(
        "integer", apply("fdiv", apply("real", a), apply("real", intervals.maximum(b, 1)))
    ),
]
trees = st.recursive(
    st.sampled_from(["h", "w"]) | st.integers(-3, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)


def compute(tree, h, w):
    if isinstance(tree, tuple):
        return tree[0](compute(tree[1], h, w), compute(tree[2], h, w))
    return {"h": h, "w": w}.get(tree, tree)


@given(trees, st.integers(0, 12), st.integers(3, 20))
def test_an_expression_has_the_value_of_its_arithmetic_and_keeps_its_bounds(tree, h, w):
    size, value = compute(tree, H, W), compute(tree, h, w)
    stored = symbolic.decode(json.loads(json.dumps(symbolic.encode(size))))
    assert symbolic.substitute(stored, {H: h, W: w}.get) == value
    low, high = intervals.Bounds({H: (0, 12), W: (3, 20)}.get)(size)
    assert low <= value <= high


def analysed(text, opset=19, **weights):
    model = load_model(models.save(text, opset=opset, **weights)).ir
    normalise(model)
    return model, shapes_of(model)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<strides=[2,3], pads=[1,0,2,1], dilations=[2,1]>(x, w)",
        'y = Conv<strides=[2,3], auto_pad="SAME_UPPER">(x, w)',
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w)",
        "y = MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,1,1,1], ceil_mode=1>(x)",
        "y = Slice(x, starts, ends, axes)",
        "y = Slice(x, ends, starts, axes, backwards)",
        "y = Resize(x, , scales)",
        "y = Pad(x, pads)",
        "a = Flatten<axis=3>(x)  y = Reshape(a, target)",
        "a, y = Split<axis=2, num_outputs=2>(x)",
        "a = Tile(x, repeats)  b = Transpose<perm=[0,1,3,2]>(a)  y = MatMul(a, b)",
        "s = Shape<start=2>(x)  n = ReduceProd<keepdims=0>(s)  y = Range(three, n, three)",
        "a = Concat<axis=1>(x, x)  y = DepthToSpace<blocksize=2>(a)",
    ],
)
def test_dims_are_those_of_a_real_run(body):
    model, sizes = analysed(
        f"(float[1,2,H,W] x) => (float[1] z) {{ {body}  f = Cast<to=1>(y)  z = ReduceSum(f) }}",
        w=noise(2, 2, 3, 3), starts=[2, -7], ends=[-1, 9], axes=[2, 3], backwards=[-2, -1],
        scales=np.float32([1, 1, 0.7, 2]), pads=[0, 0, 1, -2, 0, 0, 3, 1], target=[2, -1],
        repeats=[1, 2, 3, 1], three=3,
    )  # fmt: skip
    (dims,) = (dims for value, dims in sizes.dims.items() if value.name == "y")
    bounds, probe = sizes.bounds({"x": Range((1, 2, 5, 5), (), (1, 2, 16, 16))}), Probe(model)
    for h, w in ((5, 5), (6, 16), (7, 9), (8, 12), (16, 7)):
        real = probe.observe({"x": noise(1, 2, h, w)}).shapes["y"]
        lookup = {Expr("dim", "x", 2): h, Expr("dim", "x", 3): w}
        assert tuple(symbolic.substitute(dim, lookup.__getitem__) for dim in dims) == real
        assert all(
            bounds(dim)[0] <= size <= bounds(dim)[1] for dim, size in zip(dims, real, strict=True)
        )


def test_bounds_hold_between_the_corners():
    """200x200 and 640x640 both become 320x320, but 200x640 becomes 320x1024."""
    model, sizes = analysed(
        """(float[H,W] x) => (float[A,B] y) {
        s = Shape(x)  f = Cast<to=1>(s)  short = ReduceMin(f)  scale = Div(side, short)
        g = Mul(f, scale)  n = Cast<to=7>(g)  y = Resize(x, , , n) }""",
        side=320.0,
    )
    bounds = sizes.bounds({"x": Range((200, 200), (), (640, 640))})
    low, high = bounds(sizes.dims[model.graph.outputs[0]][1])
    assert 317 <= low <= 320
    assert 1024 <= high <= 1030
