"""Small models for INT8 and FP8, and samples for them."""

import numpy as np

from tests.models import noise, save


def rows(count=16, width=32, seed=0, name="x"):
    return [{name: noise(4 + n % 3, width, seed=seed + n)} for n in range(count)]


def pictures(count=12, seed=0):
    return [{"x": noise(2, 16, 8, 8, seed=seed + n)} for n in range(count)]


def mlp(loud=1.0, path="model.onnx"):
    """With `loud`, one channel of `r` is that much larger, and its weights that much smaller."""
    gains = np.ones(64, np.float32)
    gains[5] = loud
    return save(
        """(float[N,32] x) => (float[N,32] y) {
        h = MatMul(x, w1)  a = Add(h, b)  r = Relu(a)  g = MatMul(r, w2)  t = Tanh(g)
        y = Gemm<transB=1>(t, w3)
    }""",
        path,
        w1=noise(32, 64, seed=1, scale=0.2) * gains,
        b=noise(64, seed=2, scale=0.1),
        w2=noise(64, 48, seed=3, scale=0.15) / gains[:, None],
        w3=noise(32, 48, seed=4, scale=0.2),
    )


def residual(groups=1):
    return save(
        f"""(float[N,16,H,W] x) => (float[N,16,H,W] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1)  r = Relu(a)
        c = Conv<pads=[1,1,1,1], group={groups}>(r, w2)  n = BatchNormalization(c, one, shift, shift, one)
        s = Add(r, n)  y = Relu(s)
    }}""",
        w1=noise(16, 16, 3, 3, seed=1, scale=0.1),
        w2=noise(16, 16 // groups, 3, 3, seed=2, scale=0.1),
        one=np.ones(16, np.float32),
        shift=noise(16, seed=4, scale=0.1),
    )
