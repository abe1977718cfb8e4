import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest

import trtbuild
from tests.operators import EXAMPLES, assert_same, nms_case, onnx_runtime, tensors, topk_case
from trtbuild.artifact.backends import choose
from trtbuild.files import cache_folder
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.edit import Editor
from trtbuild.model.operators import make_node
from trtbuild.plugins import adapter, catalogue, compiler
from trtbuild.plugins.fpn import levels
from trtbuild.plugins.fpn.roi_align import MultiLevelRoiAlign
from trtbuild.plugins.native.library import PLUGIN
from trtbuild.plugins.nms.detections import Detections

needs_plugins = pytest.mark.skipif(
    not choose("auto", find_gpu()).has_plugins, reason="this TensorRT has no plugins"
)


def single_node(operator, arrays, path="model.onnx"):
    """The first axis of the first input is declared dynamic."""
    inputs = [
        ir.val(f"x{n}", ir.DataType.from_numpy(a.dtype), ir.Shape(a.shape))
        for n, a in enumerate(arrays)
    ]
    inputs[0].shape = ir.Shape(["rows", *arrays[0].shape[1:]])
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": 17}, name="one")
    graph.append(node := make_node(Editor(graph), operator, inputs, "y"))
    graph.outputs.extend(node.outputs)
    ir.save(ir.Model(graph, ir_version=10), path)
    return {value.name: array for value, array in zip(inputs, arrays, strict=True)}


def programs(architecture):
    """Every kernel for that GPU, and its first variant for each example."""
    device, found = compiler.Device(architecture, 132), {}
    for operator, arrays in EXAMPLES.values():
        first, *others = operator.variants(*tensors(operator, arrays), device)
        found = {other.source: other for other in others} | found | {first: first}
    return set(found.values())


@pytest.mark.parametrize(
    "architecture", [80, 90, *(pytest.param(n, marks=pytest.mark.full) for n in (75, 89, 120))]
)
def test_every_kernel_compiles(architecture):
    sources = {str(p.relative_to(compiler.FOLDER)) for p in compiler.FOLDER.glob("*/*.cu")}
    assert {program.source for program in programs(90)} == sources
    for program in (each for each in programs(architecture) if each.oldest <= architecture):
        assert compiler.cubin(program, architecture).startswith(b"\x7fELF")


def test_the_kernel_cache_is_shared_and_mended(monkeypatch, caplog):
    monkeypatch.setenv("TRTBUILD_CACHE", "cache")
    code = "from trtbuild.plugins.compiler import *; cubin(Program('nms/trim.cu'), 86)"
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(subprocess.run, [[sys.executable, "-c", code]] * 3))
    assert [process.returncode for process in done] == [0] * 3
    (path,) = cache_folder("kernels").glob("*.cubin")
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert whole.endswith(compiler.cubin(compiler.Program("nms/trim.cu"), 86))
    assert "damaged" in caplog.text
    assert path.read_bytes() == whole


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_reference_keeps_to_its_spec(name):
    operator, arrays = EXAMPLES[name]
    _, outputs = tensors(operator, arrays)
    results = operator.reference(*arrays)
    for index, (result, planned) in enumerate(zip(results, outputs, strict=True)):
        shape = planned.shape
        if index in operator.counted:
            shape = (min(shape[0], results[operator.counted[index]]), *shape[1:])
        assert (result.shape, result.dtype) == (shape, planned.dtype)
    assert catalogue.create(operator.name(), operator.attributes()) == operator


@needs_plugins
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name.endswith("-0") else pytest.mark.full)
        for name in EXAMPLES
        if name.endswith(("-0", "-1"))
    ],
)
def test_each_operator_builds_inside_a_plan(name):
    operator, arrays = EXAMPLES[name]
    feed = single_node(operator, arrays)
    manifest = trtbuild.build("model.onnx", "m.engine", data=[feed])
    assert [segment.kind for segment in manifest.segments] == ["tensorrt"]
    with open("m.engine", "rb") as plan:
        assert operator.name().encode() in plan.read()


@needs_plugins
def test_registering_twice():
    trtbuild.plugins.register()
    trtbuild.plugins.register()
    (trt,) = adapter.tensorrt_modules()
    names = [creator.name for creator in trt.get_plugin_registry().all_creators]
    ours = [n for n in names if n.startswith("Trtbuild") and n != PLUGIN]  # Another test's.
    assert sorted(ours) == sorted(catalogue.operators())


@pytest.mark.parametrize("seed", [seed for seed in range(42) if seed % 7 < 5])
def test_nms_gives_onnx_runtimes_indices(seed):
    operator, arrays, (expected,) = nms_case(seed)
    np.testing.assert_array_equal(operator.reference(*arrays)[0], expected)


@pytest.mark.parametrize("seed", range(20))
def test_topk_gives_onnx_runtimes_indices(seed):
    operator, arrays, expected = topk_case(seed)
    assert_same(operator.reference(*arrays), expected)


def test_detections_keep_at_the_score_threshold_and_suppress_at_the_iou_threshold():
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [7, 7, 8, 8]]])
    scores = np.float32([[[0.9, 0], [0.8, 0.7], [0.25, 0], [0.2, 0]]])
    count, kept, values, labels = Detections(0.25, 0.5, 5).reference(boxes, scores)
    assert count.tolist() == [[3]]
    assert_same(
        [values, labels], [np.float32([[0.9, 0.7, 0.25, 0, 0]]), np.int32([[0, 1, 0, 0, 0]])]
    )
    assert kept[0].tolist() == [*boxes[0, :3].tolist(), [0] * 4, [0] * 4]
    assert Detections(0.25, 0.5, 5, class_agnostic=True).reference(boxes, scores)[0] == 2
    assert Detections(0.25, 0.5, 5, background_class=0).reference(boxes, scores)[0] == 1


def test_detections_decode_anchors_and_activate_scores():
    operator = Detections(0.5, 0.5, 1, score_activation=True, box_coding=1)
    arrays = [[0.5, -1, np.log(2), 0]], [[np.log(3)]], [[10, 20, 4, 6]]
    _, box, score, _ = operator.reference(*(np.float32([array]) for array in arrays))
    assert_same([box, score], [np.float32([[[8, 11, 16, 17]]]), np.float32([[0.75]])])


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling", [0, 2, 3])
def test_roi_align_gives_onnx_runtimes_results(aligned, sampling):
    random = np.random.default_rng(sampling)
    x, boxes = random.standard_normal((2, 3, 37, 53), np.float32), levels.varied_boxes(random, 50)
    images = random.integers(0, 2, 50)
    mode = "half_pixel" if aligned else "output_half_pixel"
    expected = onnx_runtime(
        "RoiAlign", [x, boxes, images], output_height=3, output_width=5, sampling_ratio=sampling,
        spatial_scale=0.125, coordinate_transformation_mode=mode,
    )  # fmt: skip
    rois = np.float32(np.hstack([images[:, None], boxes]))
    assert_same(MultiLevelRoiAlign((0.125,), 3, 5, sampling, aligned).reference(rois, x), expected)


def test_bilinear_rounds_as_onnx_runtime_does():
    operator, (x, sizes) = EXAMPLES["Bilinear-0"]
    (expected,) = onnx_runtime("Resize", [x, *np.zeros((2, 0), "f"), sizes], mode="linear")
    np.testing.assert_allclose(*operator.reference(x, sizes), expected, atol=1e-6)


def test_the_level_formulas_part_just_below_a_boundary():
    def level(formula, side):
        reference = (0, 4, 0, 56) if formula == "mmdeploy" else (2, 4, 4, 224)
        return levels.by_formula(formula, *reference, False).of(np.float32([[0, 0, side, side]]))

    for side, expected in ((224, [2] * 4), (223.9999, [2, 1, 2, 1]), (223.999, [1] * 4)):
        assert [level(formula, side) for formula in levels.FORMULAS] == expected


@pytest.mark.parametrize(
    ("attributes", "words"),
    [({"axes": 1}, "did you mean 'axis'"), ({"axis": "x"}, "cannot take its attributes")],
)
def test_bad_attributes(attributes, words):
    with pytest.raises(trtbuild.InputError, match=words):
        catalogue.create("TrtbuildTopK", attributes)
