import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.cut_models import CASES, GUARD, GUARDED_NMS, SCENES, flat
from tests.models import noise
from tests.plugins.test_operators import needs_plugins
from trtbuild.artifact.backends import RTX, installed

pytestmark = pytest.mark.skipif(not installed(RTX), reason="needs TensorRT-RTX")


def build(case, output="m.trtb", **options):
    case = CASES[case]
    return trtbuild.build(case.save(), output, data=case.feeds, backend="rtx", **options)


def kinds(manifest):
    return "".join(segment.kind[0] for segment in manifest.segments)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("name", CASES)
def test_a_bundle_has_few_segments_and_the_models_results(name):
    assert kinds(build(name, save_onnx="m.onnx")) == CASES[name].segments
    assert trtbuild.verify("m.onnx", CASES[name].feeds, model="model.onnx", tolerance=1e-6)
    assert not Path("m.trtb.json").exists()


@needs_plugins
@pytest.mark.parametrize("name", [name for name in CASES if "h" not in CASES[name].segments])
def test_what_needs_no_host_is_also_one_plan(name, cli):
    manifest = build(name, "m.engine", save_onnx="m.onnx")
    assert kinds(manifest) == "t"
    assert sum(manifest.fusions.values()) == 1
    assert "trtbuild.plugins.register()" in cli("inspect m.engine").stdout
    assert trtbuild.verify("m.onnx", CASES[name].feeds, model="model.onnx", tolerance=1e-6)


def test_all_6000_disjoint_boxes_are_kept():
    build("nms keeps 6,000", save_onnx="m.onnx")
    assert len(trtbuild.load("m.onnx").run(CASES["nms keeps 6,000"].feeds[0])["y"]) == 6000


def test_the_whole_if_gives_way_to_nms():
    build("nms in an if", save_onnx="m.onnx")
    assert not {"If", "NonMaxSuppression"} & set(operators("m.onnx"))


def test_an_if_that_does_more_than_guard_becomes_a_branch():
    text = GUARDED_NMS.replace("Equal(size, zero)", "Less(size, hundred)")
    models.save(
        f"(float[N,4] boxes, float[N] scores) => (int64[K] kept) {{ {text} }}", hundred=100, **GUARD
    )
    feeds = [*map(flat, SCENES)]
    manifest = trtbuild.build("model.onnx", "m.trtb", data=feeds, save_onnx="m.onnx")
    assert {"b", "k"} <= set(kinds(manifest)) - {"h"} == set(kinds(manifest))
    assert trtbuild.verify("m.onnx", feeds, model="model.onnx")


def test_an_if_that_the_profile_settles_builds_as_a_plan():
    case = CASES["an if that changes the rank"]
    for sizes in ((1, 1), (2, 9)):
        feeds = [noise(4, size) for size in sizes]
        trtbuild.build(case.save(), "m.engine", data=feeds, save_onnx="m.onnx")
        assert "If" not in operators("m.onnx")
        assert trtbuild.verify("m.onnx", feeds, model="model.onnx")


def test_host_segments_are_listed_and_refused_in_a_plan(cli):
    CASES["a filter"].save()
    models.samples(CASES["a filter"].feeds)
    stock = "build model.onnx --data data --backend rtx --plugins none"
    refusal = cli(f"{stock} -o m.engine", status=3).stderr
    assert "trtbuild build model.onnx -o m.trtb" in refusal
    for command in (f"{stock} -o m.trtb", "inspect m.trtb"):
        assert "(NonZero): this TensorRT has no such operator" in cli(command).stdout


def test_a_data_dependent_dim_takes_its_provable_bounds():
    bounds = build("a filter").segments[2].profiles[0]["n/NonZero"]
    assert (bounds.min, bounds.max) == ((0, 1), (50, 1))


def test_a_dim_with_no_bound_takes_twice_what_was_seen():
    largest = max(np.ceil(10 * feed["x"].max()) for feed in CASES["a size with no bound"].feeds)
    assert build("a size with no bound").learnt["r/Max"].values.max == (2 * largest + 2,)


def test_an_operator_that_nobody_knows(cli):
    models.save("(float[4] x) => (float[4] y) { [odd] y = acme.Magic(x) }")
    error = cli("build model.onnx -o m.trtb", status=3).stderr
    assert "odd (acme.Magic)" in error
    assert "--plugin-library" in error


@pytest.mark.parametrize(
    ("plugins", "segments"), [("none", "h"), ("topk", "h"), ("nms,topk", "k"), ("all", "k")]
)
def test_the_choice_of_plugins(plugins, segments):
    assert kinds(build("nms", plugins=plugins)) == segments


def test_none_guarantees_a_stock_plan():
    for name in ("nms", "efficient nms", "topk 5,000 of 8,400", "topk with k as an input"):
        with pytest.raises(trtbuild.MachineError, match=r"-o m\.trtb"):
            build(name, "m.engine", plugins="none")


@needs_plugins
def test_auto_leaves_a_plan_stock_where_it_can():
    model = models.save("(float[8400] x) => (float[9] v, int64[9] i) { v, i = TopK(x, k) }", k=[9])
    assert not trtbuild.build(model, "m.engine").has_plugins
    assert trtbuild.build(model, "m.engine", plugins="topk").has_plugins
    assert trtbuild.build(model, "m.trtb").fusions["topk"] == 1


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--plugins nsm", 2, "did you mean 'nms'"),
        ("--plugins none,nms", 2, "give 'none' alone"),
        ("--plugin-library absent.so", 2, "no such plugin library"),
        ("--plugin-library model.onnx", 3, "cannot load the plugin library"),
        ("--max-detections 5", 2, "add --append-nms"),
        ("--append-nms --iou-threshold 2", 2, "out of range"),
        ("--append-nms", 2, "cannot find the model's head"),
    ],
)
def test_bad_options(cli, flags, status, words):
    models.dense()
    assert (
        words
        in cli(f"build model.onnx --opt-shapes x:1x32 -o m.trtb {flags}", status=status).stderr
    )


@pytest.mark.parametrize("head", ["yolov5", "yolov8"])
def test_nms_is_appended_to_a_raw_head(head, cli):
    rows = np.zeros((1, 40, 7), np.float32)
    rows[0, :3] = [10, 10, 4, 4, 0.9, 0, 1], [10, 11, 4, 4, 0.8, 0, 1], [30, 30, 2, 6, 0.5, 0.6, 0]
    dims, x = ("N,7", rows) if head == "yolov5" else ("7,N", rows.transpose(0, 2, 1))
    models.save(f"(float[B,{dims}] x) => (float[B,{dims}] y) {{ y = Relu(x) }}")
    models.samples([{"x": x}])
    cli("build model.onnx --data data -o m.trtb --append-nms --max-detections 4 --save-onnx m.onnx")
    found = trtbuild.load("m.onnx").run(x)
    scores, labels = (
        ([0.9, 0.3, 0, 0], [1, 0, 0, 0]) if head == "yolov5" else ([1, 0.9, 0.6, 0.5], [2, 0, 1, 0])
    )
    np.testing.assert_allclose(found["det_scores"], [scores], 1e-6)
    assert found["det_classes"].tolist() == [labels]
    assert found["det_boxes"][0, 0].tolist() == [8, 8, 12, 12]
    assert found["num_dets"] == np.count_nonzero(scores)
    cli("verify m.onnx data --model model.onnx")


def test_a_damaged_bundle_is_refused(cli):
    build("a filter")
    whole = Path("m.trtb").read_bytes()
    with zipfile.ZipFile("m.trtb") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}

    def refused(words="damaged"):
        assert words in cli("inspect m.trtb", status=2).stderr

    middle = len(whole) // 2
    for data in (b"", whole[:middle], whole[:middle] + b"?!" + whole[middle + 2 :], whole[:-5]):
        Path("m.trtb").write_bytes(data)
        refused()
    manifest = json.loads(members["manifest.json"])
    shuffled = json.dumps(manifest | {"segments": manifest["segments"][::-1]})
    for changes, words in (
        ({"segments/1.npz": b"other"}, "not what the manifest describes"),
        ({"segments/0.plan": None}, "segments/0.plan"),
        ({"manifest.json": None}, "manifest.json"),
        ({"manifest.json": shuffled}, "before it is read"),
        ({"manifest.json": json.dumps(manifest | {"format": 4})}, "upgrade trtbuild"),
    ):
        with zipfile.ZipFile("m.trtb", "w") as archive:
            for name, data in (members | changes).items():
                if data is not None:
                    archive.writestr(name, data)
        refused(words)
    assert {path.name for path in Path().iterdir()} == {"m.trtb", "model.onnx"}
