"""The list of passes, the policy, and the shape analysis that they share."""

import re
from pathlib import Path

import onnx_ir as ir
import pytest

import trtbuild
from tests import models
from tests.compiler.units import unit_of
from tests.cut_models import CASES
from tests.models import noise
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.decisions import Decisions
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.compiler.policy import Policy
from trtbuild.model.edit import Editor
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Range

BUILD = "build model.onnx --data data --dump-passes passes --no-check -o m.trtb"


def dumped():
    return sorted(path.name for path in Path("passes").glob("*.onnx"))


@pytest.mark.parametrize("name", ["convnet", "nms in an if", "efficient nms"])
def test_the_graph_after_each_pass_gives_the_models_answers(cli, name):
    feeds = CASES[name].feeds[:2] if name in CASES else [{"x": noise(2, 3, 16, 16)}]
    CASES[name].save() if name in CASES else models.convnet()
    models.samples(feeds)
    options = "" if name in CASES else "--precision fp16 --plugins conv"
    told = re.findall(r"(?m)^pass ([\w-]+): [\d.]+ s: (.*)", cli(f"{BUILD} -v {options}").stderr)
    names = ["normalise", *(name for name, _ in told)]
    assert dumped() == [f"{number:02}-{name}.onnx" for number, name in enumerate(names)]
    assert any(re.search(r"\+\d trtbuild\.Trtbuild.* \d fused \(", effect) for _, effect in told)
    for file in dumped():
        assert trtbuild.verify(Path("passes", file), "data", model="model.onnx"), file


def test_a_dump_replaces_only_an_earlier_dump(cli):
    models.convnet()
    models.samples([{"x": noise(1, 3, 8, 8)}])
    cli(f"{BUILD} --precision fp16")
    longer = dumped()
    Path("passes/notes.txt").write_text("mine")
    cli(BUILD)
    assert len(dumped()) < len(longer)
    assert Path("passes/notes.txt").exists()
    cli(f"{BUILD} --save-onnx passes/00-normalise.onnx", status=2)
    cli(BUILD.replace("passes --no", "m.trtb --no"), status=2)
    again = BUILD.replace("model.onnx", "passes/00-normalise.onnx")
    assert "also an input" in cli(again, status=2).stderr
    Path("model.onnx").rename("passes/07-mine.onnx")
    models.convnet()
    assert "did not write it" in cli(BUILD, status=2).stderr
    assert "07-mine.onnx" in dumped()
    cli(BUILD.replace("passes --no", "passes/notes.txt --no"), status=2)


TWO = """(float[N,4000] a, float[N,16] b) => (float[N,3] y, float[N,3] z) {
    [long] y, i = TopK(a, k)  [short] z, j = TopK(b, k) }"""


def two_topks():
    normalise(model := load_model(models.save(TWO, k=[3])).ir)
    return model, {"a": Range.exactly((2, 4000)), "b": Range.exactly((2, 16))}


def test_the_manifest_records_the_choice_for_each_region():
    feed = {"a": noise(2, 4000), "b": noise(2, 16)}
    manifest = trtbuild.build(models.save(TWO, k=[3]), "m.trtb", data=[feed])
    assert [(r.family, r.node, r.fused, r.reason) for r in manifest.regions] == [
        ("topk", "long (TopK)", True, "estimated faster"),
        ("topk", "short (TopK)", False, "--plugins topk or --tune chooses ours"),
    ]
    assert trtbuild.Manifest.from_json(manifest.to_json(), "") == manifest


def test_a_measurement_of_one_region_decides_only_for_it():
    unit = unit_of(*two_topks())
    unit.decisions = Decisions(tuned={"topk": False, "short (TopK)": True})
    assert sorted(node.op_type for node in run_passes(unit).model.graph)[-2:] == [
        "TopK",
        "TrtbuildTopK",
    ]
    assert [region.fused for region in unit.report.regions] == [False, True]


@pytest.mark.parametrize(
    ("policy", "needed", "chosen"),
    [
        (Policy(None, is_bundle=False), False, False),
        (Policy(None, is_bundle=False), True, True),
        (Policy(None, is_bundle=True), False, True),
        (Policy(None, True, measured={"nms": False}), True, True),
        (Policy(frozenset(), is_bundle=True), True, False),
        (Policy(frozenset(["nms"]), True, dropped=["nms"]), True, False),
    ],
)
def test_the_order_of_the_policys_reasons(policy, needed, chosen):
    assert policy.choose("nms", needed=needed, faster=True)[0] == chosen


def test_the_shape_analysis_is_kept_until_the_graph_is_edited():
    model, _ = two_topks()
    first, node = shapes_of(model), model.graph[0]
    assert shapes_of(model) is first
    node.replace_input_with(1, Editor(model.graph).constant([7]))
    assert shapes_of(model).dims[node.outputs[0]][1] == 7
    node.attributes.add(ir.AttrInt64("axis", 0))
    assert shapes_of(model).dims[node.outputs[0]] == (7, 4000)
