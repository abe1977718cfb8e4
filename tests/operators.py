"""Cases for the operators, with ONNX Runtime's answers where ONNX has the operator."""

import numpy as np
import onnx
import onnxruntime

from trtbuild.plugins import catalogue
from trtbuild.plugins.nms.greedy import crowd
from trtbuild.plugins.nms.indices import Nms
from trtbuild.plugins.spec import Tensor, plan_outputs
from trtbuild.plugins.topk.topk import TopK

EXAMPLES = {
    f"{kind.__name__}-{number}": example
    for kind in catalogue.operators().values()
    for number, example in enumerate(kind.examples(np.random.default_rng(0)))
}


def tensors(operator, arrays):
    split = len(arrays) - operator.shape_input_count
    inputs = [Tensor(array.shape, array.dtype) for array in arrays[:split]]
    return inputs, plan_outputs(operator, inputs, [array.tolist() for array in arrays[split:]])


def onnx_runtime(op_type, arrays, outputs=1, opset=17, **attributes):
    names, results = [f"x{n}" for n in range(len(arrays))], [f"y{n}" for n in range(outputs)]
    types = [onnx.helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, **attributes)],
        "one",
        [onnx.helper.make_tensor_value_info(n, t, None) for n, t in zip(names, types, strict=True)],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, dict(zip(names, arrays, strict=True)))


def nms_case(seed):
    """Ties, none valid, all valid, degenerate boxes and odd sizes, in turn and together."""
    random = np.random.default_rng(seed)
    sizes = [(1, 1, 1), (2, 3, 19), (1, 2, 111), (3, 1, 989), (1, 1, 6007), (3, 70, 300)]
    batch, classes, length = [*sizes, (1, 2, 45001)][seed % 7]
    boxes = crowd(random, batch, length) * np.float32(random.choice([0.01, 1, 1e3]))
    scores = random.standard_normal((batch, classes, length), np.float32)
    if random.random() < 0.5:
        scores = np.round(scores * random.choice([0, 1, 50])).astype(np.float32)
    if random.random() < 0.4:  # Whole numbers: overlaps at the threshold, and boxes with no area.
        boxes = np.round(boxes / boxes.max() * 14)
    if random.random() < 0.4:
        boxes[..., :] = np.where(
            random.random((batch, length, 1)) < 0.3, boxes[..., [2, 1, 0, 3]], boxes
        )
    limit = np.array([random.choice([0, 1, 100, 2000, 2000, 2**63 - 1])], np.int64)
    thresholds = [
        [random.choice([0, 0.25, 0.5, 0.5, 0.7, 1])],
        [random.choice([-99, -99, 0, 1, 999])],
    ]
    arrays = [
        boxes,
        scores,
        np.minimum(limit, 3000) if length > 9999 else limit,
        *np.float32(thresholds),
    ]
    centred = int(random.random() < 0.3)
    return (
        Nms(bool(centred)),
        arrays,
        onnx_runtime("NonMaxSuppression", arrays, center_point_box=centred),
    )


def topk_case(seed):
    random = np.random.default_rng(seed)
    shapes = [(1,), (19, 111), (3, 989, 5), (8400,), (2, 70001), (200000,), (300, 129)]
    shape = shapes[seed % 7]
    axis, largest = int(np.argmax(shape)), int(random.random() < 0.7)
    x = random.standard_normal(shape, np.float32)
    x = [x, np.round(x * 3), x * 0, np.exp(15 * x), np.where(x > 0, np.inf, x)][seed % 5]
    k = np.array([min(random.choice([1, 7, 1000, 5000, 10**6]), shape[axis])], np.int64)
    return (
        TopK(axis, bool(largest)),
        [x, k],
        onnx_runtime("TopK", [x, k], 2, axis=axis, largest=largest),
    )


def assert_near_levels(got, want):
    """Floats that differ in their last bits may round to neighbouring levels, but seldom do."""
    got, want, is_fp8 = np.float32(got), np.float32(want), want.dtype.kind not in "iu"
    step = np.maximum(np.abs(want) / 8, 2.0**-5) if is_fp8 else 1
    assert (np.abs(got - want) <= step).all() and np.mean(got != want) <= 0.02


def assert_same(actual, expected, operator=None):
    """With an operator that quantises, its 8-bit results are judged as levels."""
    levels = getattr(operator, "levels", None) or getattr(operator, "levels_to", None)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.name in (levels, "float8_e4m3fn"):
            assert_near_levels(got, want)
        elif want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:
            tolerance = {"float16": 2e-3, "bfloat16": 1.6e-2}.get(want.dtype.name, 5e-5)
            np.testing.assert_allclose(np.float64(got), np.float64(want), tolerance, tolerance)
