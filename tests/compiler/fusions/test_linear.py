import numpy as np
import pytest

from tests import models
from tests.compiler.units import named, unit_of
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.plugins.linear.linear import Linear
from trtbuild.shapes.ranges import Range

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{name: RANDOM.normal(0, 0.25, (16, 24)).astype(np.float32) for name in "wv"},
    **{name: RANDOM.normal(0, 0.25, (13, 24)).astype(np.float32) for name in ("shallow", "other")},
    "wide": RANDOM.normal(0, 0.25, (16, 48)).astype(np.float32),
    "turned": RANDOM.normal(0, 0.25, (24, 16)).astype(np.float32),
    **{name: RANDOM.normal(0, 1, 24).astype(np.float32) for name in "bg"},
    "table": RANDOM.normal(0, 1, (1, 5, 24)).astype(np.float32),
    "zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0,
    "root": 2**0.5, "cubic": 0.044715, "slope": 0.7978846, "quick": 1.702, "slow": 1.6,
    **{name: np.array(x) for name, x in {"flat": [-1, 16], "back": [-1, 5, 24]}.items()},
    **{name: np.array([x]) for name, x in {"i0": 0, "i13": 13, "i24": 24, "i48": 48, "last": -1}.items()},
}  # fmt: skip
H = "h = MatMul(x, w)"


def fused(body, precision="fp16"):
    """The operators left, with ours as themselves. It fails if the answers change."""
    used = {
        name: x
        for name, x in CONSTANTS.items()
        if name in body.replace(",", " ").replace(")", " ").replace("(", " ").split()
    }
    models.save(
        f"(float[N,5,16] x, float[N,5,24] r) => (float[N,5,24] y) {{ {body} }}", opset=22, **used
    )
    normalise(model := load_model("model.onnx").ir)
    feed = {"x": models.noise(3, 5, 16), "r": models.noise(3, 5, 24)}
    (expected,) = Executor(model, literal=True).run(feed).values()
    profile = {key: Range.exactly(array.shape) for key, array in feed.items()}
    unit = unit_of(model, profile, precision=precision, plugins="linear")
    model = run_passes(unit, named("gelu-as-tanh", "downcast", "fuse-linear")).model
    (actual,) = Executor(model).run(feed).values()
    assert models.relative_error(actual, expected) < (3e-3 if precision == "fp16" else 3e-2)
    free = "Cast", "Reshape", "Shape", "Concat"
    return [
        operator_of(n) or n.op_type
        for n in model.graph
        if n.op_type not in free and n.outputs[0].dtype.is_floating_point()
    ]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("activation", "body"),
    [
        ("identity", "y = Add(b, h)"),
        ("identity", "a = Mul(g, h)  c = Sub(a, b)  y = Div(c, three)"),
        ("relu", "y = Max(zero, h)"),
        ("relu6", "y = Clip(h, zero, six)"),
        ("silu", "s = Sigmoid(h)  y = Mul(s, h)"),
        ("silu", "n = Neg(h)  e = Exp(n)  d = Add(e, one)  y = Div(h, d)"),
        ("gelu", "y = Gelu(h)"),
        ("gelu", "a = Div(h, root)  e = Erf(a)  s = Add(e, one)  m = Mul(h, half)  y = Mul(m, s)"),
        ("gelu_tanh", 'y = Gelu<approximate="tanh">(h)'),
        ("gelu_tanh", "p = Pow(h, three)  c = Mul(p, cubic)  s = Add(h, c)  a = Mul(s, slope)  t = Tanh(a)  u = Add(t, one)  m = Mul(h, half)  y = Mul(m, u)"),
        ("quick_gelu", "a = Mul(h, quick)  s = Sigmoid(a)  y = Mul(h, s)"),
        ("hard_swish", "a = Add(h, three)  c = Clip(a, zero, six)  m = Mul(h, c)  y = Div(m, six)"),
        ("squared_relu", "a = Relu(h)  y = Mul(a, a)"),
    ],
)  # fmt: skip
def test_an_activation_is_known_by_what_it_computes(activation, body, precision):
    (only,) = fused(f"{H}  {body}", precision)
    family = "gelu" if precision == "bf16" and activation.startswith("gelu") else activation
    assert only.activation.startswith(family)  # BF16 is too coarse to tell the two GELUs apart.


@pytest.mark.parametrize(
    "body",
    [
        f"{H}  y = Add(r, h)",
        f"{H}  y = Add(h, table)",
        f"{H}  a = Add(h, r)  y = Relu(a)",
        "f = Reshape(x, flat)  h = Gemm<transB=1, alpha=0.5, beta=2.0>(f, turned, b)  k = Reshape(h, back)  a = Mul(k, g)  y = Add(a, r)",
        f"{H}  s = Shape(h)  k = Reshape(h, s)  y = Relu(k)",
    ],
)
def test_residuals_and_views_are_taken(body):
    assert [type(each) for each in fused(body)] == [Linear]


@pytest.mark.parametrize(
    ("activation", "body"),
    [
        ("silu", f"{H}  u = MatMul(x, v)  s = Sigmoid(h)  a = Mul(h, s)  y = Mul(a, u)"),
        ("gelu", "z = Neg(x)  u = MatMul(z, v)  c = Add(u, b)  h = MatMul(z, w)  a = Gelu(h)  y = Mul(c, a)"),
        ("relu", "h = MatMul(x, wide)  p, q = Split<axis=-1, num_outputs=2>(h)  a = Relu(q)  y = Mul(p, a)"),
        ("sigmoid", "h = MatMul(x, wide)  p = Slice(h, i0, i24, last)  q = Slice(h, i24, i48, last)  a = Sigmoid(p)  y = Mul(a, q)"),
    ],
)  # fmt: skip
def test_a_gated_pair_is_one_kernel(activation, body):
    (only,) = (each for each in fused(body) if each != "Neg")
    assert (only.activation, only.gated) == (activation, True)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{H}  a = Mul(h, slow)  s = Sigmoid(a)  y = Mul(h, s)", ["Mul", "Sigmoid", "Mul"]),
        (f"{H}  a = Relu(h)  y = Add(a, r)", ["Add"]),
        (f"{H}  a = Relu(h)  y = Add(a, h)", ["Relu", "Add"]),
        (f"{H}  y = Sub(b, h)", ["Sub"]),
        (f"{H}  y = Add(h, h)", ["Add"]),
        (f"{H}  s = Shape(h)  e = Expand(b, s)  y = Add(h, e)", ["Expand", "Add"]),
    ],
)
def test_what_an_epilogue_cannot_do_stays(body, left):
    assert [each for each in fused(body) if isinstance(each, str)] == left


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(s, shallow)  y = Add(h, r)",
        "h = MatMul(s, shallow)  u = MatMul(s, other)  a = Relu(h)  y = Mul(a, u)",
    ],
)
def test_a_depth_that_is_no_multiple_of_8_is_padded(body, precision):
    left = fused(f"s = Slice(x, i0, i13, last)  {body}", precision)
    assert left[:2] == ["Slice", "Pad"] and [*map(type, left[2:])] == [Linear]
