from pathlib import Path

import onnx
import pytest

import trtbuild
from benchmarks import language, zoo
from tests.conftest import has_gpu
from tests.models import heavy_types, noise, relative_error

pytestmark = pytest.mark.full


def builds_in_fp16(model, feeds, **options):
    options = options or {"data": feeds}
    manifest = trtbuild.build(model, "m.engine", precision="fp16", save_onnx="m.onnx", **options)
    assert Path("m.onnx").stat().st_size < 0.6 * model.stat().st_size
    return manifest, trtbuild.verify("m.onnx", feeds, model=model)


def test_resnet50():
    feeds = list(zoo.imagenet_batches())
    assert builds_in_fp16(zoo.resnet50(), feeds)[1].passed
    assert not has_gpu() or trtbuild.verify("m.engine", feeds, model=zoo.resnet50()).passed


def test_vit():
    pixels = zoo.photographs(224, 224) * 2 - 1
    assert builds_in_fp16(zoo.vit(), [pixels[:1], pixels[1:3]])[1].passed


@pytest.mark.parametrize("name", language.REPOSITORIES)
def test_real_language_models_keep_every_token(name):
    language.prepare(name, Path())
    for plugins, engine in (("auto", "m.engine"), ("attention", "m.trtb")):
        manifest = trtbuild.build(
            "model.onnx",
            engine,
            data="samples",
            precision="fp16",
            plugins=plugins,
            save_onnx="m.onnx",
        )
        assert (heavy_types("m.onnx"), manifest.fp32_share) == ({"float16"}, 0)
        assert language.lowest_cosine(Path(engine if has_gpu() else "m.onnx"), Path())[0] >= 0.999


@pytest.mark.parametrize(
    ("part", "shapes"),
    [
        ("det", [(1, 192, 384), (1, 320, 640)]),
        ("rec", [(1, 48, 320), (2, 48, 640)]),
        ("cls", [(1, 48, 192), (4, 48, 192)]),
    ],
)
def test_ppocr(part, shapes):
    assert builds_in_fp16(zoo.ocr(part), [zoo.page(*shape) for shape in shapes])[1].passed


def test_ppocrs_detector_from_paddles_own_file(paddle_files):
    ranges = paddle_files / "ocr_det_2024-08.pbtxt"
    manifest, result = builds_in_fp16(zoo.ocr("det"), [zoo.page(1, 416, 960)], ranges=ranges)
    assert manifest.profiles[0]["x"].max == (1, 3, 960, 960)
    assert result.passed


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_model_above_2_gb(precision):
    width, layers = 8192, 9
    nodes = [
        onnx.helper.make_node("MatMul", [f"v{n}", f"w{n}"], [f"v{n + 1}"]) for n in range(layers)
    ]
    ends = [onnx.helper.make_tensor_value_info(f"v{n}", 1, ["N", width]) for n in (0, layers)]
    graph = onnx.helper.make_graph(nodes, "large", ends[:1], ends[1:])
    expected = x = noise(2, width)
    with open("large.bin", "wb") as file:
        for n in range(layers):
            weight = noise(width, width, seed=n, scale=width**-0.5)
            tensor = graph.initializer.add(
                name=f"w{n}", data_type=1, dims=weight.shape, data_location=1
            )
            for key, value in {"location": "large.bin", "offset": file.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.tobytes())
            expected = expected @ weight
    opset = onnx.helper.make_opsetid("", 17)
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset]), "large.onnx")
    assert Path("large.bin").stat().st_size > 2**31
    trtbuild.build(
        "large.onnx", "m.engine", data=[x, x[:1]], precision=precision, save_onnx="m.onnx"
    )
    assert relative_error(trtbuild.load("m.onnx").run(x)[f"v{layers}"], expected) < 5e-3
    for path in Path().iterdir():
        path.unlink()
