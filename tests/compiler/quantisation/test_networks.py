"""Narrow networks of other kinds, as their exporters write them."""

from pathlib import Path

import pytest

import trtbuild
from tests.models import noise

torch = pytest.importorskip("torch")
full = pytest.mark.full


def text(kind, dynamo):
    from benchmarks.architectures import padded_tokens
    from tests import transformer_models

    transformer_models.text(kind, dynamo)
    return [padded_tokens(2 + n % 2, 12 + n, words=100) for n in range(9)]


def exported(make, *shape, half=False):
    from benchmarks import zoo

    torch.manual_seed(0)
    module, feeds = make(torch.nn), [{"x": noise(*shape, seed=n)} for n in range(9)]
    feeds = [{"x": feed["x"].astype("e")} for feed in feeds] if half else feeds
    example, axes = (torch.from_numpy(feeds[0]["x"]),), {"x": {0: "batch"}}
    zoo.export(
        module.half() if half else module,
        example,
        "model.onnx",
        input_names=["x"],
        dynamic_axes=axes,
    )
    return feeds


def vocoder(nn):
    normed = nn.utils.parametrizations.weight_norm
    return nn.Sequential(
        normed(nn.Conv1d(16, 32, 7, padding=3)), nn.LeakyReLU(), normed(nn.ConvTranspose1d(32, 16, 4, 2)),
        nn.LeakyReLU(), nn.Conv1d(16, 16, 3, dilation=3, bias=False), nn.Tanh(),
    )  # fmt: skip


def volumes(nn):
    return nn.Sequential(
        nn.Conv3d(16, 32, 3), nn.InstanceNorm3d(32), nn.ReLU(), nn.Conv3d(32, 16, 1)
    )


def upsampler(nn):
    return nn.Sequential(nn.Conv2d(16, 32, 3, 2), nn.SiLU(), nn.ConvTranspose2d(32, 16, 2, 2))


def convnext(nn):
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt(
        [CNBlockConfig(32, 64, 1), CNBlockConfig(64, None, 1)], layer_scale=1.0, num_classes=20
    )


def mobile(nn):
    from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

    config = InvertedResidualConfig(16, 3, 64, 16, True, "HS", 1, 1, 1.0)
    return nn.Sequential(*(InvertedResidual(config, nn.BatchNorm2d) for _ in range(2)))


def copied(model, feeds):
    Path("model.onnx").write_bytes(model.read_bytes())
    return feeds


def yolo():
    from benchmarks import networks

    feeds = [{"x": noise(1, 3, 64, 64 + n % 2 * 32, seed=n)} for n in range(9)]
    return copied(networks.exported("yolov5s", narrow=True), feeds)


def detector(kind):
    from benchmarks import detectors

    feeds = [detectors.image(120 + 8 * n, 160, seed=n) for n in range(6)]
    return copied(detectors.exported(kind, True, **detectors.SMALL), feeds)


def llama():
    from tests.dynamic_networks import llama

    return [feed for feeds in llama() for feed in feeds]


CASES = {
    "vocoder": (lambda: exported(vocoder, 2, 16, 40), 1, []),
    "in-fp16": (lambda: exported(upsampler, 2, 16, 9, 9, half=True), 1, []),
    "volumes": (lambda: exported(volumes, 2, 16, 6, 6, 6), 1, [full]),
    "convnext": (lambda: exported(convnext, 2, 3, 32, 32), 0.6, [full]),
    "mobile": (lambda: exported(mobile, 2, 16, 12, 12), 0.6, [full]),
    "gpt2": (lambda: text("gpt2", False), 0.8, [full]),
    "qwen3": (lambda: text("qwen3", True), 0.5, [full]),
    "t5": (lambda: text("t5", False), 0.5, [full]),
    "llama": (llama, 0.5, [full]),
    "yolo": (yolo, 0.1, [full]),
    "retinanet": (lambda: detector("retinanet"), 0.1, [full]),
    "maskrcnn": (lambda: detector("maskrcnn"), 0.01, [full]),
}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=case[2]) for name, case in CASES.items()]
)
def test_it_builds_within_the_budget(name, precision):
    make, least_share, _ = CASES[name]
    *feeds, unseen = make()
    output = "m.trtb" if name in ("retinanet", "maskrcnn") else "m.engine"
    manifest = trtbuild.build(
        "model.onnx", output, data=feeds, precision=precision, save_onnx="q.onnx"
    )
    done = manifest.quantisation
    assert done.share >= least_share - 1e-9 and done.error <= 0.1 and manifest.checked.samples
    assert not any("no scale" in (layer.left or "") for layer in done.layers)
    assert manifest.detections or trtbuild.verify("q.onnx", [unseen], model="model.onnx")
