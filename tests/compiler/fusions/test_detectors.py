"""torchvision's detectors, from the unchanged export. The narrow ones have a tiny backbone."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtbuild
from benchmarks import detectors, zoo
from benchmarks.detection import agreement, images
from benchmarks.detectors import SMALL, few_images
from tests.cut_models import pyramid
from tests.models import noise
from tests.plugins.test_operators import needs_plugins
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import cut
from trtbuild.compiler.partition.placement import Partition
from trtbuild.compiler.precision.named import BY_THE_CHECK
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Point, excesses
from trtbuild.shapes.symbolic import substitute
from trtbuild.verification.detections import compare_detections

torch = pytest.importorskip("torch")

NEVER_LEFT = {"NonZero", "NonMaxSuppression", "RoiAlign", "ScatterElements", "Loop", "If"}


def check(model, feeds, output="m.trtb", **options):
    """Build, and compare the rewritten graph with the original on the CPU."""
    options |= {"tf32": False, "no_check": True}  # The check would drop a faulty fusion.
    manifest = trtbuild.build(model, output, data=feeds, save_onnx="m.onnx", **options)
    ours, theirs, found = trtbuild.load("m.onnx"), trtbuild.load(model), []
    for feed in feeds:
        actual, expected = ours.run(feed), theirs.run(feed)
        assert {n: a.shape for n, a in actual.items()} == {n: a.shape for n, a in expected.items()}
        for suffix in ("", "1"):
            names = [n for n in expected if n.rstrip("1") + suffix == n]
            if names:
                same, total = agreement(actual, {name: expected[name] for name in names})
                assert same >= 0.99 * total
                found.append(total)
    assert max(found) >= 20
    return manifest, found


def stays_on_the_device(manifest):
    assert not any(segment.kind == "host" or segment.waits for segment in manifest.segments)
    assert not NEVER_LEFT & {node.op_type for node in onnx.load("m.onnx").graph.node}
    assert set(manifest.counts) == {spec.name for spec in manifest.outputs}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("maskrcnn", {}),
        pytest.param(
            "maskrcnn",
            {"opset": 11, "levels": 3, "num_classes": 2, "box_score_thresh": 0.02},
            marks=pytest.mark.full,
        ),
        ("fasterrcnn", {"opset": 20, "levels": 5, "rpn_score_thresh": 0.49, "sampling_ratio": 0}),
        pytest.param(
            "fasterrcnn",
            {"opset": 13, "levels": 1, "box_nms_thresh": 0.3, "num_classes": 30},
            marks=pytest.mark.full,
        ),
        pytest.param("retinanet", {}, marks=pytest.mark.full),
    ],
)
def test_a_narrow_detector_is_a_bundle_with_no_host_segment(kind, options):
    manifest, found = check(detectors.exported(kind, True, **SMALL, **options), few_images(kind))
    stays_on_the_device(manifest)
    assert found[-1] == 0
    assert "TrtbuildBilinear" in [segment.operator for segment in manifest.segments]


def test_with_every_operator_of_ours_it_still_stays_on_the_device():
    model = detectors.exported("maskrcnn", True, **SMALL)
    manifest, _ = check(model, few_images("maskrcnn"), plugins="all")
    stays_on_the_device(manifest)
    assert manifest.coverage["conv"].left == {}


@pytest.mark.full
def test_an_export_of_two_images():
    a, b, c, blank = few_images("maskrcnn")
    feeds = [{"image": x, "image1": y} for x, y in ((a, b), (c, blank), (blank, a))]
    stays_on_the_device(check(detectors.exported("maskrcnn", True, images=2, **SMALL), feeds)[0])


@needs_plugins
def test_narrow_mask_rcnn_is_one_plan():
    model = detectors.exported("maskrcnn", True, **SMALL)
    manifest, _ = check(model, few_images("maskrcnn"), "m.engine")
    stays_on_the_device(manifest)
    assert (manifest.fusions["nms"], manifest.fusions["fpn"]) == (2, 3)


@pytest.mark.full
def test_with_the_fpn_fusion_off_the_pooling_goes_to_the_host():
    model = detectors.exported("maskrcnn", True, **SMALL)
    manifest, _ = check(model, few_images("maskrcnn"), plugins="nms,topk")
    reasons = [why for segment in manifest.segments for why in (segment.reasons or {}).values()]
    assert manifest.fusions["fpn"] == 0
    assert any("it is not padded, as" in why for why in reasons)


def test_fp16_keeps_coordinates_in_fp32():
    model, feeds = detectors.exported("maskrcnn", True, **SMALL), few_images("maskrcnn")
    manifest = trtbuild.build(model, "m.trtb", data=feeds, precision="fp16", save_onnx="m.onnx")
    for segment in manifest.segments:
        if segment.operator == "TrtbuildMultiLevelRoiAlign":
            assert [spec.dtype for spec in segment.operands] == ["float32", *["float16"] * 4]
        elif segment.operator == "TrtbuildNms":
            assert segment.operands[0].dtype == "float32"
    assert trtbuild.verify("m.onnx", feeds, model=model)
    assert (manifest.checked.dropped, BY_THE_CHECK in manifest.kept_in_fp32) == ([], False)


def test_the_segments_run_one_after_another_within_their_profiles():
    """At sizes that were not collected, and that no corner of the profile gives."""
    model, feeds = detectors.exported("maskrcnn", True, **SMALL), few_images("maskrcnn")
    profile = trtbuild.build(
        model, "m.trtb", data=feeds, save_onnx="m.onnx", no_check=True
    ).profiles[0]
    graph = load_model("m.onnx").ir
    sizes = shapes_of(graph)
    pieces, ranges = (
        cut(graph, sizes, Partition(graph, sizes, {})),
        CutRanges(graph, sizes, profile, {}),
    )
    for shape in ((40, 300), (200, 56), (123, 124)):
        known = {"image": detectors.image(*shape)}
        for piece in pieces:
            own = {value.name: ranges.of(value) for value in piece.inputs}
            assert not excesses(own, Point({name: known[name].shape for name in own}))
            for name, dim in piece.shape_only.items():
                known[name] = np.zeros(
                    substitute(dim, lambda s, at=(3, *shape): at[s.args[1]]), np.int32
                )
            part = piece.model or trtbuild.model.edit.extract(graph, piece.nodes, piece.outputs)
            if piece.kind == "kernel":  # Its shape inputs come from the host.
                for value in part.graph.inputs:
                    if value.name not in known:
                        (whole,) = (v for v in piece.nodes[0].inputs if v.name == value.name)
                        numbers = sizes.contents[whole].tolist()
                        known[value.name] = np.array(
                            [
                                substitute(n, lambda s, at=(3, *shape): at[s.args[1]])
                                for n in numbers
                            ]
                        )
            known |= Executor(part).run({v.name: known[v.name] for v in part.graph.inputs})
        same, total = agreement(known, trtbuild.load(model).run(known["image"]))
        assert same == total > 0


class Pooling(torch.nn.Module):
    def __init__(self):
        from torchvision.ops import MultiScaleRoIAlign

        super().__init__()
        self.pool = MultiScaleRoIAlign(list("abcd"), 7, 2)

    def forward(self, boxes, *maps):
        return self.pool(dict(zip("abcd", maps, strict=True)), [boxes], [(512, 640)])


@pytest.fixture
def pooling_block():
    feeds = [pyramid(512, 640, 21), pyramid(320, 256, 7)]
    feeds = [{"boxes": feed.pop("rois")[:, 1:], **feed} for feed in feeds]
    axes = {name: {2: f"{name}h", 3: f"{name}w"} for name in feeds[0]} | {"boxes": {0: "count"}}
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    zoo.export(Pooling(), example, "model.onnx", input_names=list(axes), dynamic_axes=axes)
    return feeds


def test_boxes_on_level_boundaries_at_two_image_sizes(pooling_block):
    manifest = trtbuild.build("model.onnx", "m.trtb", data=pooling_block, save_onnx="m.onnx")
    assert "".join(segment.kind[0] for segment in manifest.segments) == "tk"
    assert trtbuild.verify("m.onnx", pooling_block, model="model.onnx", tolerance=1e-5)


def test_a_block_that_only_looks_like_pooling_is_left_alone(pooling_block):
    model = ir.load("model.onnx")
    next(node for node in model.graph if node.op_type == "Mul").op_type = "Max"  # Not the area.
    ir.save(model, "model.onnx")
    manifest = trtbuild.build("model.onnx", "m.trtb", data=pooling_block, save_onnx="m.onnx")
    assert any(not r.fused and "it gives other" in r.reason for r in manifest.regions)
    assert trtbuild.verify("m.onnx", pooling_block, model="model.onnx", tolerance=1e-5)


def test_detections_are_compared_as_sets():
    corners = np.abs(noise(50, 2, scale=100))
    expected = {
        "boxes": np.hstack([corners, corners + 30]),
        "labels": np.arange(50) % 3,
        "scores": np.linspace(0, 1, 50, dtype=np.float32),
    }

    def faults(**changes):
        actual = {name: array[::-1] for name, array in (expected | changes).items()}
        return {d.fault for d in compare_detections(actual, expected, expected, 1e-4).values()}

    assert faults() == faults(boxes=expected["boxes"] + 0.01) == {None}
    assert faults(boxes=expected["boxes"] + 1) == {"50 of 50 detections have no match"}
    assert faults(scores=expected["scores"] + 0.01) == {"50 of 50 detections have no match"}
    assert faults(labels=expected["labels"] % 2) == {"16 of 50 detections have no match"}
    assert faults(**{n: a[5:] for n, a in expected.items()}) == {"5 of 50 detections have no match"}
    assert faults(scores=expected["scores"] * np.nan) == {"some detections hold NaN"}


@pytest.mark.full
@pytest.mark.parametrize("output", ["m.trtb", pytest.param("m.engine", marks=needs_plugins)])
@pytest.mark.parametrize("kind", ["maskrcnn", "fasterrcnn", "ssdlite"])
def test_a_full_size_detector(kind, output):
    manifest, found = check(detectors.exported(kind), images(kind), output)
    stays_on_the_device(manifest)
    assert found[-1] == 0


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssd300_vgg16", "maskrcnn_resnet50_fpn_v2"]
)
def test_others_of_the_family(kind):
    options = {} if "ssd" in kind else SMALL
    stays_on_the_device(check(detectors.exported(kind, **options), few_images(kind))[0])
