import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.units import after_pass
from tests.models import noise


@pytest.mark.parametrize(
    ("opset", "body", "is_kept"),
    [
        (10, "d = Dropout<ratio=0.5>(x)  y = Relu(d)", False),
        (17, "d, unused = Dropout(x, half, no)  y = Relu(d)", False),
        (17, "y = Dropout(x)", True),
        (17, "d, mask = Dropout(x, half, no)  y = Where(mask, d, half)", True),
        (17, "d = Dropout(x, zero, yes)  y = Relu(d)", True),
        (17, "d = Dropout(x, half, training)  y = Relu(d)", True),
    ],
)
def test_only_an_idle_dropout_goes(opset, body, is_kept):
    text = f"(float[N] x, bool training) => (float[N] y) {{ {body} }}"
    models.save(text, opset=opset, half=0.5, zero=0.0, no=False, yes=True)
    left = after_pass("drop-dropout", {"x": noise(5), "training": np.array(False)})
    assert ("Dropout" in left) == is_kept


def test_attention_is_then_fused():
    text = """(float[B,2,S,8] q, float[B,2,8,S] k, float[B,2,S,8] v) => (float[B,2,S,8] y) {
        s = MatMul(q, k)  p = Softmax(s)  d = Dropout(p, half, no)  y = MatMul(d, v) }"""
    feed = {"q": noise(1, 2, 5, 8), "k": noise(1, 2, 8, 5), "v": noise(1, 2, 5, 8, seed=1)}
    model = models.save(text, half=0.5, no=False)
    assert trtbuild.build(model, "m.trtb", data=[feed], plugins="attention").fusions["attention"]
