"""A graph that a fusion matches is changed a little, and must then give the same answers, fused or not."""

import numpy as np
import onnx_ir as ir
import pytest

from tests import mutants
from tests.mutants import GRAPHS, builds_for, check_mutant, original, rewritten
from trtbuild.api.assemble import count_fusions
from trtbuild.compiler.normalise import normalise
from trtbuild.model.edit import Editor, clone
from trtbuild.model.structure import all_nodes

SMALL = [name for name in GRAPHS if name != "Mask R-CNN"]


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        *((name, 50) for name in SMALL),
        ("Mask R-CNN", 2),
        *(pytest.param(name, 400, marks=pytest.mark.full) for name in SMALL),
        pytest.param("Mask R-CNN", 60, marks=pytest.mark.full),
    ],
)
def test_mutants_keep_their_answers(name, seeds):
    ran = [check_mutant(name, seed, builds_for(name)) for seed in range(seeds)]
    assert sum(ran) >= seeds // 4


def fusions_after(name, kind, label, index, *steps):
    """With those nodes put before an input of the first node of that kind whose name has `label`."""
    base, feeds = original(name)
    model = clone(base)
    node = next(n for n in all_nodes(model.graph) if n.op_type == kind and label in (n.name or ""))
    mutants.interpose(Editor(model.graph), node, index, *steps)
    normalise(model)
    return count_fusions(rewritten(model, feeds, *builds_for(name)[-1]).graph)


def casts(*dtypes):
    return [("Cast", [], {"to": int(dtype)}) for dtype in dtypes]


@pytest.mark.parametrize("through", [ir.DataType.INT32, ir.DataType.BFLOAT16, ir.DataType.FLOAT16])
@pytest.mark.parametrize(("kind", "label"), [("Softmax", ""), ("MatMul", "/MatMul_1")])
def test_a_cast_that_rounds_is_not_idle(kind, label, through):
    steps = casts(through, ir.DataType.FLOAT)
    assert fusions_after("packed attention", kind, label, 0) == {"attention": 1}
    assert fusions_after("packed attention", kind, label, 0, *steps) == {}


@pytest.mark.parametrize(
    ("kind", "label", "index", "step"),
    [
        ("Mul", "box_roi_pool", 0, ("Max", [np.float32(0)], {})),  # Only for inverted boxes.
        ("Sqrt", "box_roi_pool", 0, ("Abs", [], {})),
        ("Resize", "", 3, ("Min", [1000], {})),
    ],
)
def test_a_threshold_that_no_trial_meets_stops_a_fusion(kind, label, index, step):
    label = label or next(
        inner.name
        for node in original("Mask R-CNN")[0].graph
        for inner in all_nodes([node])
        if node.op_type == "Loop" and inner.op_type == "Resize"
    )
    assert fusions_after("Mask R-CNN", kind, label, index, step)["fpn"] != 3
