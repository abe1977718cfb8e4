"""Graphs that a fusion matches, and small changes after which it may no longer hold."""

import functools
import random

import numpy as np
import onnx_ir as ir

from tests import models
from tests.compiler.units import unit_of
from tests.cut_models import CASES
from tests.mask_models import LOWEST, feed, masked
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import PASSES, ROUNDING, run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.errors import InputError
from trtbuild.model.edit import Editor, clone, expose
from trtbuild.model.load import load_model
from trtbuild.model.structure import all_nodes, constant, describe
from trtbuild.shapes.feeds import point_of
from trtbuild.shapes.ranges import Range


def _exported(how):
    from tests.attention_models import export

    return "model.onnx", export(how, dynamo=False)


def _convolutions():
    text = """(float[N,8,H,W] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  n = BatchNormalization(a, g, b, b, g)  m = Mul(n, row)
        s = Sigmoid(m)  t = Mul(m, s)  c = Conv<pads=[1,1,1,1]>(t, w)  r = Add(c, t)  u = Relu(r)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(u)  z = Resize(p, "", twice)
        d = Conv<strides=[2,2]>(z, point)  j = Concat<axis=1>(d, p)  e, f = Split<axis=1>(j, halves)
        k = ReduceMean<axes=[2,3]>(e)  y = Mul(f, k) }"""
    weights = {"w": noise(8, 8, 3, 3, scale=0.1), "point": noise(8, 8, 1, 1), "row": noise(8, 1, 1)}
    weights |= {"b": noise(8), "g": np.abs(noise(8)) + 1, "twice": np.float32([1, 1, 2, 2])}
    feeds = [{"x": noise(*shape)} for shape in ((1, 8, 8, 8), (2, 8, 16, 12))]
    return models.save(text, **weights, halves=[8, 8]), feeds


def _patches_and_gelu():
    text = """(float[N,3,8,8] x) => (float[] y) {
        c = Conv<strides=[4,4]>(x, w, b)  r = Reshape(c, flat)  t = Transpose<perm=[0,2,1]>(r)
        m = MatMul(t, dense)  h = Add(m, b)  d = Div(h, root)  e = Erf(d)  p = Add(e, one)
        q = Mul(h, p)  y = Mul(q, half) }"""
    weights = {"w": noise(4, 3, 4, 4, scale=0.2), "b": noise(4), "dense": noise(4, 4)}
    path = models.save(text, **weights, flat=[0, 4, -1], root=2**0.5, one=1.0, half=0.5)
    return path, [{"x": noise(n, 3, 8, 8)} for n in (1, 4)]


def _detector():
    from benchmarks import detectors

    path = detectors.exported("maskrcnn", True, levels=2, min_size=64, max_size=96, box_detections_per_img=8, rpn_post_nms_top_n_test=40)  # fmt: skip
    return path, [{"image": x} for x in detectors.few_images("maskrcnn")[:2]]


_SQUARE = [feed(4, 4, 4), feed(2, 9, 4), feed(9, 9, 4)]
GRAPHS = {
    "two masks": lambda: (masked([("cached", "where", -np.inf), ("padding", "counts", LOWEST)], size=4), _SQUARE),
    "window and bias": lambda: (masked([("window", "in a bias", LOWEST)], size=4, guard=False), _SQUARE),
    "packed attention": lambda: _exported("packed filled"),
    "causal attention": lambda: _exported("sdpa causal"),
    "convolutions": _convolutions,
    "patches and GELU": _patches_and_gelu,
    "Mask R-CNN": _detector,
    **{name: lambda case=case: (case.save(), case.feeds) for name, case in CASES.items() if "NonMax" in case.text and "6,000" not in name},
}  # fmt: skip


@functools.cache
def original(name):
    path, feeds = GRAPHS[name]()
    model = load_model(path).ir
    normalise(model)
    return model, feeds


def interpose(editor, node, index, *steps):
    value = node.inputs[index]
    for kind, others, attributes in steps:
        made = editor.node(kind, [value, *map(editor.constant, others)], "mutation", **attributes)
        node.prepend(made)
        value = made.outputs[0]
    node.replace_input_with(index, value)


def mutate(model, chance):
    """Make one change, and say what it was. It may be one that ONNX Runtime refuses."""
    node, editor = chance.choice(list(all_nodes(model.graph))), Editor(model.graph)
    index = chance.choice([n for n, value in enumerate(node.inputs) if value] or [None])
    if index is None or not (dtype := node.inputs[index].dtype):
        return None
    array, number = constant(node.inputs[index]), dtype.numpy().type
    ways = ["cast", "consumer", "attribute", "swap", *["constant"] * 3 * (array is not None)]
    match way := chance.choice([*ways, "bound", "offset"]):
        case "cast":
            through = chance.choice([ir.DataType.INT32, ir.DataType.UINT8, ir.DataType.BOOL])
            interpose(
                editor, node, index, *(("Cast", [], {"to": int(t)}) for t in (through, dtype))
            )
        case "consumer" if node.graph is model.graph:
            model.graph.append(reader := editor.node("Identity", node.outputs[:1], "second"))
            model.graph.outputs.append(reader.outputs[0])
        case "constant":
            changed = ~array if array.dtype == bool else chance.choice([array * 2, -array, array + 1, np.zeros_like(array)])  # fmt: skip
            node.replace_input_with(index, editor.constant(np.asarray(changed, array.dtype)))
        case "attribute":
            name = chance.choice([*node.attributes, "axis"])
            old = node.attributes[name].value if name in node.attributes else -1
            if isinstance(old, int) and name != "to":
                node.attributes[name] = ir.AttrInt64(name, old + chance.choice([-1, 1]))
            elif isinstance(old, tuple | list) and isinstance(old[0], int):
                node.attributes[name] = ir.AttrInt64s(name, chance.sample(old, len(old)))
            else:
                return None
        case "swap" if len(node.inputs) > 1:
            a, b = node.inputs[-2:]
            node.replace_input_with(len(node.inputs) - 2, b)
            node.replace_input_with(len(node.inputs) - 1, a)
        case "bound" if dtype != ir.DataType.BOOL:
            kind, limit = chance.choice([("Max", 0), ("Min", 3), ("Min", 50)])
            interpose(editor, node, index, (kind, [number(limit)], {}))
        case "offset" if dtype.is_floating_point():  # On scores, this is a second mask.
            interpose(editor, node, index, ("Add", [number(chance.choice([-1e4, 0.5]))], {}))
        case _:
            return None
    return f"{way} at input {index} of {describe(node)}"


def rewritten(model, feeds, precision, plugins):
    """Every rewrite of such a build, but with nothing rounded unless our convolution needs it."""
    points = [point_of(one, ()) for one in feeds]
    profile = {name: functools.reduce(Range.widened, (p.range_of(name) for p in points)) for name in feeds[0]}  # fmt: skip
    unit = unit_of(clone(model), profile, precision=precision, plugins=plugins)
    rounds = precision != "fp32" and plugins != "conv"
    return run_passes(unit, PASSES[:ROUNDING] if rounds else PASSES).model


def check_mutant(name, seed, builds):
    """Return whether the mutant ran, and fail if any build's rewrites change its answers."""
    base, feeds = original(name)
    model = clone(base)
    with np.errstate(all="ignore"):
        what = mutate(model, random.Random(seed))
    try:
        normalise(model)
        scores = [node.inputs[0].name for node in model.graph if node.op_type == "Softmax"]
        expose((watched := clone(model)).graph, scores)
        reference = Executor(watched, literal=True)
        expected = [reference.run(one) for one in feeds]
    except InputError:
        return False
    if not all((answers[name] < np.inf).all() for answers in expected for name in scores):
        return False  # Nothing is promised for scores that are NaN or plus infinity.
    for precision, plugins in builds if what else ():
        if (precision, plugins) == ("fp16", "conv") and what.startswith(
            ("cast", "offset", "constant at input 4")
        ):
            continue  # These make much of rounding, or overflow.
        new = Executor(rewritten(model, feeds, precision, plugins), literal=True)
        tolerance = 2e-2 if plugins == "conv" else 3e-3
        for one, answers in zip(feeds, expected, strict=True):
            for output, got in new.run(one).items():
                want, note = answers[output], f"{output}, {precision} {plugins}, after {what}"
                assert got.shape == want.shape, note
                is_known = np.isfinite(want)
                scale = np.abs(want[is_known]).max(initial=0) if want.dtype.kind == "f" else 0
                np.testing.assert_allclose(got[is_known], want[is_known], 0, tolerance * scale, err_msg=note)  # fmt: skip
    return bool(what)


def builds_for(name):
    if name == "convolutions":
        return [("fp16", "conv"), ("fp32", "conv"), ("fp16", "none")]
    if name in CASES or name == "Mask R-CNN":
        return [("fp32", "nms,topk,fpn")]
    return [("fp16", "none"), ("fp32", "attention")]
