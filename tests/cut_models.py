"""Models that TensorRT-RTX cannot build whole, each with samples and its bundle's segments."""

from dataclasses import dataclass, field

import numpy as np

from tests import models
from tests.models import noise
from trtbuild.plugins.nms.greedy import crowd


@dataclass
class Case:
    text: str
    segments: str
    """t for tensorrt, k for kernel and h for host."""
    feeds: list
    weights: dict = field(default_factory=dict)

    def save(self):
        return models.save(self.text, **self.weights)


def boxes_and_scores(length, scale=1.0, batch=1, classes=2):
    random = np.random.default_rng(length)
    scores = random.random((batch, classes, length), np.float32) * scale
    return {"boxes": crowd(random, batch, length), "scores": scores}


def disjoint_boxes(count):
    corners = np.arange(count, dtype=np.float32)[None, :, None] * 2
    boxes = np.concatenate([corners, corners, corners + 1, corners + 1], -1)
    return {"boxes": boxes, "scores": np.abs(noise(1, 1, count)) + 1}


def flat(feed):
    return {"boxes": feed["boxes"][0], "scores": feed["scores"][0, 0]}


def pyramid(height, width, count):
    random = np.random.default_rng(count)
    corners = random.integers(0, 40, (count, 2))
    sides = np.resize([20, 111.9, 112, 223.9999, 224, 447.9, 448], (2, count)).T
    rois = np.hstack([np.zeros((count, 1)), corners, corners + sides])
    maps = {f"p{n}": noise(1, 8, height >> n, width >> n, seed=n) for n in (2, 3, 4, 5)}
    return {"rois": np.float32(rois), **maps}


NMS = {"limit": [20], "iou": np.float32([0.5]), "least": np.float32([0.3])}
VECTORS = [{"x": x} for x in (noise(50, 8), noise(9, 8, seed=1), -np.abs(noise(20, 8)))]
SCENES = [boxes_and_scores(*case) for case in ((300, 1), (19, 1), (111, 0.1))]
GUARDED_NMS = """
    shape = Shape(boxes)  size = ReduceProd<keepdims=0>(shape)  none = Equal(size, zero)
    kept = If(none) <
        then_branch = idle () => (int64[0] e) { e = Constant<value=int64[0] {}>() },
        else_branch = busy () => (int64[K] i) {
            b = Unsqueeze(boxes, first)  s = Unsqueeze(scores, first_two)
            t = NonMaxSuppression(b, s, all, iou)  c = Gather<axis=1>(t, third)  i = Squeeze(c, second)
        }>
"""
GUARD = {
    "zero": 0, "first": [0], "second": [1], "third": [2], "first_two": [0, 1],
    "all": [2**63 - 1], "iou": np.float32([0.5]),
}  # fmt: skip

CASES = {
    "nms": Case(
        """(float[B,N,4] boxes, float[B,2,N] scores) => (int64[K,3] y) {
            y = NonMaxSuppression(boxes, scores, limit, iou, least) }""",
        "k",
        [*SCENES, boxes_and_scores(50, batch=3)],
        NMS,
    ),
    "nms keeps 6,000": Case(
        """(float[1,6000,4] boxes, float[1,1,6000] scores) => (int64[K,3] y) {
            y = NonMaxSuppression(boxes, scores, limit, iou) }""",
        "k",
        [disjoint_boxes(6000)],
        NMS | {"limit": [6000]},
    ),
    "nms with settings as inputs": Case(
        """(float[1,N,4] boxes, float[1,2,N] scores, int64[1] most, float[1] close) => (int64[K,3] y) {
            y = NonMaxSuppression(boxes, scores, most, close) }""",
        "k",
        [SCENES[0] | {"most": np.array([n]), "close": np.float32([n / 100])} for n in (5, 70, 0)],
    ),
    "nms and a mean over what it keeps": Case(
        """(float[1,N,4] boxes, float[1,2,N] scores) => (float[1,4] y, float[1,K,8] z) {
            t = NonMaxSuppression(boxes, scores, limit, iou, least)  i = Gather<axis=1>(t, two)
            b = Gather<axis=1>(boxes, i)  y = ReduceSum<keepdims=0>(b, second)  z = MatMul(b, w) }""",
        "ktt",
        SCENES,
        NMS | {"two": 2, "second": [1], "w": noise(4, 8)},
    ),
    "nms in an if": Case(
        f"""(float[N,4] boxes, float[N] scores) => (float[K,4] y, int64[K] kept) {{
            {GUARDED_NMS} y = Gather(boxes, kept) }}""",
        "kkkt",
        [flat(SCENES[0]), flat(SCENES[1]), flat(boxes_and_scores(0))],
        GUARD,
    ),
    "efficient nms": Case(
        """(float[B,N,4] boxes, float[B,2,N] scores)
            => (int32[B,1] n, float[B,30,4] b, float[B,30] s, int32[B,30] c) {
            t = Transpose<perm=[0,2,1]>(scores)
            n, b, s, c = EfficientNMS_TRT<max_output_boxes=30, score_threshold=0.3, iou_threshold=0.5,
                background_class=-1, box_coding=0, score_activation=0, plugin_version="1">(boxes, t) }""",
        "tk",
        [*SCENES, boxes_and_scores(50, batch=3)],
    ),
    "topk 5,000 of 8,400": Case(
        """(float[B,8400] x) => (float[B,5000] y, int64[B,5000] i) {
            r = Relu(x)  v, i = TopK(r, k)  y = Neg(v) }""",
        "tkt",
        [{"x": noise(2, 8400)}, {"x": noise(1, 8400)}],
        {"k": [5000]},
    ),
    "topk with k as an input": Case(
        "(float[8400] x, int64[1] k) => (float[K] v, int64[K] i) { v, i = TopK(x, k) }",
        "k",
        [{"x": noise(8400), "k": np.array([k])} for k in (5000, 3, 4000)],
    ),
    "a filter": Case(
        """(float[N,8] x) => (float[K,8] y) {
            c = Gather<axis=1>(x, zero)  p = Greater(c, naught)  n = NonZero(p)  i = Squeeze(n, first)
            g = Gather(x, i)  y = MatMul(g, w) }""",
        "tkt",
        VECTORS,
        {"zero": 0, "naught": 0.0, "first": [0], "w": noise(8, 8)},
    ),
    "a filter whose result is summed": Case(
        """(float[N,8] x) => (float[1,8] y, float[M,8] z) {
            c = Gather<axis=1>(x, zero)  p = Greater(c, naught)  n = NonZero(p)  i = Squeeze(n, first)
            g = Gather(x, i)  m = MatMul(g, w)  y = ReduceSum(m, first)  z = Concat<axis=0>(m, x) }""",
        "tktt",
        VECTORS,
        {"zero": 0, "naught": 0.0, "first": [0], "w": noise(8, 8)},
    ),
    "a shape that crosses a cut": Case(
        """(float[1,1,H,W] x) => (float[1,1,A,B] y) {
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  m = GlobalAveragePool(p)
            d = Det(m)  s = Shape(p)  f = Cast<to=1>(s)  g = Mul(f, factors)  n = Cast<to=7>(g)
            y = Expand(d, n) }""",
        "tht",
        [{"x": noise(1, 1, *size)} for size in ((8, 30), (21, 9), (14, 14))],
        {"factors": np.float32([1, 1, 1.5, 0.7])},
    ),
    "a size with no bound": Case(
        """(float[N,8] x) => (float[K] y, int64[2,J] n) {
            n = NonZero(x)  m = ReduceMax<keepdims=0>(x)  s = Mul(m, ten)  r = Range(naught, s, one)
            y = Sigmoid(r) }""",
        "ktt",
        VECTORS,
        {"naught": 0.0, "one": 1.0, "ten": 10.0},
    ),
    "an operator of onnx runtime's own": Case(
        """(float[N,8] x) => (float[N,8] y) {
            a = MatMul(x, w)  g = com.microsoft.CDist<metric="euclidean">(a, w)
            y = MatMul(g, w) }""",
        "tht",
        VECTORS,
        {"w": noise(8, 8)},
    ),
    "an if that changes the rank": Case(
        """(float[N,T] x) => (float y) {
            s = Shape(x)  t = Gather(s, one)  single = Equal(t, one)
            z = If(single) <then_branch = a () => (float[N] u) { u = Squeeze(x, second) },
                else_branch = b () => (float[N,T] v) { v = Identity(x) }>
            y = ReduceSum<keepdims=0>(z) }""",
        "btth",
        [{"x": noise(4, 1)}, {"x": noise(4, 3)}],
        {"one": 1, "second": [1]},
    ),
    "sequences, doubles and a constant output": Case(
        """(float[N,8] x) => (double[4,8] y, float[8,8] w) {
            r = Relu(x)  q = SplitToSequence(r, four)  e = SequenceAt(q, one)
            d = Cast<to=11>(e)  y = Sqrt(d) }""",
        "th",
        VECTORS,
        {"four": 4, "one": 1, "w": noise(8, 8)},
    ),
    "mmdeploy's pooling": Case(
        """(float[R,5] rois, float[1,8,H2,W2] p2, float[1,8,H3,W3] p3, float[1,8,H4,W4] p4,
            float[1,8,H5,W5] p5) => (float[R,8,7,7] y) {
            p = acme.MMCVMultiLevelRoiAlign<output_height=7, output_width=7, pool_mode=1, aligned=1,
                sampling_ratio=0, roi_scale_factor=-1.0, finest_scale=56,
                featmap_strides=[4.0, 8.0, 16.0, 32.0]>(rois, p2, p3, p4, p5)
            y = Relu(p) }""",
        "kt",
        [pyramid(512, 640, 21), pyramid(320, 256, 7), pyramid(320, 256, 0)],
    ),
}
