"""Generated chains beside TensorRT's plan of the same nodes, and beside a copy of as many bytes.

python -m benchmarks.elementwise [NAME...]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import trtbuild
from benchmarks.timing import bare, in_one_graph
from tests import models
from trtbuild.gpu.driver import Buffer


def _half(*shape):
    return np.float16(models.noise(*shape))


CASES = {
    "patches": (
        """(float[B,3,224,224] x) => (float16[N,768] y) { h = Cast<to=10>(x)  r = Reshape(h, cut)
        t = Transpose<perm=[0,2,4,1,3,5]>(r)  y = Reshape(t, rows) }""",
        {"cut": [0, 3, 14, 16, 14, 16], "rows": [-1, 768]},
    ),
    "class-token": (
        """(float16[B,196,768] x) => (float16[B,197,768] y) { b = Shape<end=1>(x)
        s = Concat<axis=0>(b, ones)  e = Expand(token, s)  c = Concat<axis=1>(e, x)
        y = Add(c, places) }""",
        {"ones": [1, 1], "token": _half(1, 1, 768), "places": _half(1, 197, 768)},
    ),
    "channels-last": (
        "(float16[B,256,56,56] x) => (float16[B,56,56,256] y) { y = Transpose<perm=[0,2,3,1]>(x) }",
        {},
    ),
    "channels-first": (
        """(float16[B,7,7,2048] x) => (float[B,2048,7,7] y) {
        t = Transpose<perm=[0,3,1,2]>(x)  y = Cast<to=1>(t) }""",
        {},
    ),
    "image": (
        """(float[B,3,224,224] x) => (float16[B,224,224,3] y) {
        h = Cast<to=10>(x)  y = Transpose<perm=[0,2,3,1]>(h) }""",
        {},
    ),
    "excitation": (
        """(float16[B,28,28,120] x, float16[B,1,1,120] g) => (float16[B,28,28,120] y) {
        s = HardSigmoid(g)  y = Mul(x, s) }""",
        {},
    ),
    "shifted-windows": (
        """(float16[B,56,56,96] x) => (float16[N,49,96] y) { a, b = Split<axis=1>(x, parts)
        c = Concat<axis=1>(b, a)  d, e = Split<axis=2>(c, parts)  f = Concat<axis=2>(e, d)
        r = Reshape(f, cut)  t = Transpose<perm=[0,1,3,2,4,5]>(r)  y = Reshape(t, windows) }""",
        {"parts": [3, 53], "cut": [-1, 8, 7, 8, 7, 96], "windows": [-1, 49, 96]},
    ),
    "gate": (
        """(float16[B,256,6144] x) => (float16[B,256,3072] y) { a, b = Split<axis=2>(x, parts)
        s = Sigmoid(a)  g = Mul(a, s)  y = Mul(g, b) }""",
        {"parts": [3072, 3072]},
    ),
    "mean-pooling": (
        """(float16[B,128,384] x, float16[B,128,1] w) => (float16[B,384] y) { m = Mul(x, w)
        total = ReduceSum<keepdims=0>(m, one)  a = Abs(w)  count = ReduceSum<keepdims=0>(a, one)
        y = Div(total, count) }""",
        {"one": [1]},
    ),
    "squeeze": (
        """(float16[B,28,28,120] x) => (float16[B,120,1,1] y) {
        t = Transpose<perm=[0,3,1,2]>(x)  y = GlobalAveragePool(t) }""",
        {},
    ),
    "softmax": (
        "(float16[B,32,6625] x) => (float[B,32,6625] y) { p = Softmax(x)  y = Cast<to=1>(p) }",
        {},
    ),
    "upcast": ("(float16[B,128,768] x) => (float[B,128,768] y) { y = Cast<to=1>(x) }", {}),
}


def _feed(model, batch):
    kinds = {value.name: value.type.tensor_type for value in onnx.load(model).graph.input}
    return {
        name: models.noise(*(dim.dim_value or batch for dim in kind.shape.dim)).astype(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for name, kind in kinds.items()
    }


def measure(name, folder, ways=("elementwise", "none"), timing=contextlib.nullcontext):
    """Microseconds at batch 8, from a profile of 1 to 8: ours, TensorRT's, and a copy's."""
    text, weights = CASES[name]
    model = models.save(text, Path(folder, f"{name}.onnx"), **weights)
    feeds, times, answers = [_feed(model, 8), _feed(model, 8), _feed(model, 1)], [], []
    for plugins in ways:
        path = Path(folder, f"{name}-{plugins}.trtb")
        trtbuild.build(model, path, data=feeds, plugins=plugins, check=False)
        with trtbuild.load(path) as session, session.context:
            answers.append(session.run(feeds[0])["y"])
            enqueue = bare(session, feeds[0])
            size = (answers[0].nbytes + sum(x.nbytes for x in feeds[0].values())) // 2
            a, b = Buffer(size), Buffer(size)
            with timing():
                times.append(in_one_graph(enqueue, session.stream))
                copy = in_one_graph(
                    lambda stream, a=a, b=b, n=size: stream.copy(a.pointer, b.pointer, n),
                    session.stream,
                )
    assert models.relative_error(answers[0], answers[-1]) < 2e-3
    return *times, copy


if __name__ == "__main__":
    print("| Chain | Ours | TensorRT | A copy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for case in sys.argv[1:] or CASES:
            print(f"| {case} |", *(f"{time:.1f} |" for time in measure(case, scratch)))
