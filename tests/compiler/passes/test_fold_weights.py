import numpy as np
import pytest

from tests import models
from tests.compiler.units import after_pass
from tests.models import noise

WEIGHTS = {
    "v": noise(8, 8, 3),
    "g": noise(8, 1, 1),
    "m": noise(5, 5),
    "levels": np.ones((5, 5), np.int8),
    "half": 0.5,
    "huge": [1 << 16, 1, 5, 5],
}
NORM = "n = ReduceL2<axes=[1,2]>(v)  s = Div(g, n)  w = Mul(v, s)"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{NORM}  y = Conv(x, w)", "Conv"),
        (f"{NORM}  a = ConvTranspose(x, w)  y = Conv(a, w)", "ConvTranspose Conv"),
        ("b = ReduceMean<axes=[1,2], keepdims=0>(v)  y = Conv(x, v, b)", "Conv"),
        ("t = Transpose(m)  y = MatMul(x, t)", "MatMul"),
        ("p = MatMul(m, m)  r = Relu(p)  y = MatMul(x, r)", "MatMul"),
        ("p = MatMul(m, m)  r = ReduceMax(p)  y = Add(x, r)", "ReduceMax Add"),
        ("r = ReduceMax<keepdims=0>(x)  w = Mul(m, r)  y = MatMul(x, w)", "ReduceMax Mul MatMul"),
        ("d = DequantizeLinear(levels, half)  t = Transpose(d)  y = MatMul(x, t)", "DequantizeLinear Transpose MatMul"),
        ("e = Expand(m, huge)  y = MatMul(x, e)", "Expand MatMul"),
    ],
)  # fmt: skip
def test_weights_are_folded_unless_they_vary_are_quantised_or_grow(body, left):
    models.save(f"(float[N,8,5] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    assert after_pass("fold-weights", {"x": noise(1, 8, 5)}, precision="fp16") == left.split()
