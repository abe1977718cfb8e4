"""Small models, written in ONNX's text syntax."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from trtbuild.model.dependence import reads_contents
from trtbuild.model.inference import infer_types
from trtbuild.model.load import load_model
from trtbuild.model.structure import ancestors


def save(text, path="model.onnx", opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1, "com.microsoft": 1]>\nmodel '
    model = onnx.parser.parse_model(header + text)
    for name, array in weights.items():
        array = np.asarray(array, np.float32 if isinstance(array, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return Path(path)


def noise(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def samples(feeds, folder="data"):
    Path(folder).mkdir(exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(Path(folder, f"{number}.npz"), **feed)
    return folder


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def heavy_types(path):
    """The types that Softmax, attention and products take in a saved graph, rotary angles aside."""
    model = load_model(path).ir
    infer_types(model)
    kinds = ("Softmax", "Attention", "TrtbuildAttention", "Gemm", "MatMul")
    angles = ancestors((n.inputs[0] for n in model.graph if n.op_type == "Cos"), reads_contents)
    heavy = (n for n in model.graph if n.op_type in kinds and n.outputs[0] not in angles)
    return {node.inputs[0].dtype.numpy().name for node in heavy}


def relu():
    return save("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }")


def dense(path="model.onnx", seed=1):
    return save(
        "(float[N,32] x) => (float[N,16] y) { h = MatMul(x, w)  a = Add(h, b)  y = Tanh(a) }",
        path,
        w=noise(32, 16, seed=seed, scale=0.2),
        b=noise(16, seed=2),
    )


def lengths():
    return save("""(float[B,T] a, int64[B] len) => (float[B,T] y) {
        f = Cast<to=1>(len)  axes = Constant<value_ints=[1]>()
        u = Unsqueeze(f, axes)  y = Mul(a, u)
    }""")


def expand():
    return save("(float[1,3] x, int64[2] size) => (float[A,B] y) { y = Expand(x, size) }")


def layer_norm():
    return save(
        """(float[N,64] x) => (float[N,64] y) {
        h = MatMul(x, w)  mean = ReduceMean<axes=[-1]>(h)  centred = Sub(h, mean)
        square = Pow(centred, two)  variance = ReduceMean<axes=[-1]>(square)
        padded = Add(variance, epsilon)  deviation = Sqrt(padded)  normal = Div(centred, deviation)
        y = MatMul(normal, w)
    }""",
        w=noise(64, 64, seed=1, scale=1 / 8),
        two=2.0,
        epsilon=1e-12,
    )


def masked_softmax():
    return save(
        """(float[N,16] x, float[N,16] mask) => (float[N,16] y) {
        scores = MatMul(x, w)  hidden = Sub(one, mask)  bias = Mul(hidden, huge)
        biased = Add(scores, bias)  p = Softmax(biased)  y = MatMul(p, w)
    }""",
        w=noise(16, 16, seed=1, scale=0.3),
        one=1.0,
        huge=-1e12,
    )


def masked_feed():
    mask = np.ones((3, 16), np.float32)
    mask[0], mask[1, 9:] = 0, 0
    return {"x": noise(3, 16), "mask": mask}


def convnet():
    """A narrow residual classifier."""
    return save(
        """(float[N,3,H,W] x) => (float[N,10] y) {
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w1)  r = Relu(a)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        c = Conv<pads=[1,1,1,1]>(p, w2)  n = BatchNormalization(c, one, shift, shift, one)
        s = Add(n, p)  g = GlobalAveragePool(s)  f = Flatten(g)  y = Gemm(f, w3)
    }""",
        w1=noise(8, 3, 3, 3, seed=1, scale=0.3),
        w2=noise(8, 8, 3, 3, seed=2, scale=0.2),
        w3=noise(8, 10, seed=3),
        one=np.ones(8, np.float32),
        shift=noise(8, seed=4),
    )


def pool_and_resize():
    """It runs only at even sizes."""
    return save(
        """(float[N,1,H,W] x) => (float[N,1,H,W] y) {
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  r = Resize(p, , twice)  y = Add(x, r)
    }""",
        twice=np.float32([1, 1, 2, 2]),
    )


def positions():
    """It runs up to a length of 50."""
    return save(
        """(float[B,T] a, float[B,T] b) => (float[B,T] y) {
        s = Shape<start=1>(a)  p = Slice(table, zero, s)  m = Mul(a, b)  y = Add(m, p)
    }""",
        table=noise(50),
        zero=[0],
    )
