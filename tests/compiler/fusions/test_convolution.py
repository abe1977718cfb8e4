import numpy as np
import pytest

import trtbuild
from benchmarks import zoo
from tests import models
from tests.models import noise
from tests.plugins.test_operators import needs_plugins

pytest.importorskip("torch")
from benchmarks import networks


def fused(model, feeds, output="m.trtb"):
    manifest = trtbuild.build(
        model, output, data=feeds, precision="fp16", plugins="conv", save_onnx="m.onnx"
    )
    assert trtbuild.verify("m.onnx", feeds, model=model, tolerance=1e-2)
    assert manifest.checked.dropped == []
    return manifest


@pytest.mark.parametrize("narrow", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("output", ["m.trtb", pytest.param("m.engine", marks=needs_plugins)])
@pytest.mark.parametrize(
    ("kind", "convolutions", "changes"), [("resnet50", 53, 1), ("yolov5s", 60, 4)]
)
def test_every_convolution_is_fused(kind, convolutions, changes, output, narrow):
    manifest = fused(
        networks.exported(kind, narrow), [noise(1, 3, 64, 64), noise(2, 3, 96, 128)], output
    )
    coverage = manifest.coverage["conv"]
    assert (manifest.fusions["conv"], coverage.found, coverage.layout_changes) == (
        convolutions,
        convolutions,
        changes,
    )
    assert [segment.kind for segment in manifest.segments].count("tensorrt") == 1


@pytest.mark.full
@needs_plugins
def test_real_resnet50():
    manifest = fused(zoo.resnet50(), list(zoo.imagenet_batches())[-3:], "m.engine")
    assert (manifest.fusions["conv"], manifest.coverage["conv"].layout_changes) == (53, 1)


WEIGHTS = {
    "w": noise(16, 16, 3, 3, scale=0.1), "odd": noise(5, 16, 1, 1, scale=0.3), "back": noise(16, 5, 2, 3),
    "point": noise(16, 16, 1, 1, scale=0.3), "b": noise(16), "g": np.abs(noise(16)) + 1,
    "row": noise(16, 1, 1), "twice": np.float32([1, 1, 2, 2]), "halves": [8, 8], "one": [1], "nine": [9],
    "low": 0.0, "high": 1.0,
}  # fmt: skip
FIRST = "a = Conv<pads=[1,1,1,1]>(x, w, b)"


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        (
            "n = BatchNormalization(a, g, b, b, g)  m = Mul(n, row)  s = Add(row, m)  y = LeakyRelu<alpha=0.2>(s)",
            ["leaky_relu none"],
        ),
        ("s = Add(x, a)  y = Relu(s)", None),
        (
            "s = Sigmoid(a)  m = Mul(a, s)  c = Conv(m, point)  r = Relu(c)  y = Add(m, r)",
            ["silu none", "relu after"],
        ),
        ("c = Conv(a, point)  s = Add(c, a)  y = Sigmoid(s)", ["identity none", "sigmoid before"]),
        ("r = Relu(a)  y = Add(r, a)", ["identity none"]),
        ('o = Conv(a, odd)  y = Conv<auto_pad="SAME_LOWER">(o, back)', None),
        (
            "c = Clip(a, low, high)  p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)  y = Conv(p, point)",
            None,
        ),
        (
            "p = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0]>(a)  y = Conv<strides=[2,3]>(p, w)",
            None,
        ),
        (
            "m = GlobalAveragePool(a)  c = Conv(m, point)  h = HardSigmoid(c)  s = Mul(a, h)  y = Conv(s, w)",
            None,
        ),
        (
            "l, r = Split<axis=1>(a, halves)  s = Slice(a, one, nine, one)  c = Concat<axis=1>(r, s)  y = Conv(c, w)",
            None,
        ),
        ('r = Resize<mode="linear">(a, , twice)  y = Conv(r, w)', None),
        (
            "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  s = Shape(a)  r = Resize(p, , , s)  y = Add(r, a)",
            None,
        ),
        ("r = Resize(a, , twice)  c = Concat<axis=2>(r, r)  y = Conv(c, w)", None),
    ],
)
def test_the_layout_changes_only_at_the_borders(body, kernels):
    model = models.save(f"(float[N,16,H,W] x) => (float[] y) {{ {FIRST}  {body} }}", **WEIGHTS)
    manifest = fused(model, [noise(1, 16, 8, 10), noise(2, 16, 13, 7)])
    assert (manifest.coverage["conv"].left, manifest.coverage["conv"].layout_changes) == ({}, 2)
    found = [s.attributes for s in manifest.segments if s.operator == "TrtbuildConv"]
    assert kernels in (None, [f"{given['activation']} {given['residual']}" for given in found])


def test_without_tf32_long_sums_are_ours_too():
    text = f"(float[N,16,8,8] x) => (float[N,16] y) {{ {FIRST}  f = Flatten(a)  y = Gemm(f, long, b) }}"
    model, feeds = models.save(text, long=noise(1024, 16), **WEIGHTS), [noise(2, 16, 8, 8)]
    manifest = trtbuild.build(
        model, "m.trtb", data=feeds, plugins="conv", tf32=False, save_onnx="m.onnx"
    )
    assert manifest.fusions["conv"] == 2
    assert trtbuild.verify("m.onnx", feeds, model=model, tolerance=1e-5)


def test_what_stays_with_tensorrt_is_reported(cli):
    models.save(
        f"(float[1,16,9,9] x) => (float[] y) {{ {FIRST}  v = Mul(a, a)  [own] y = Conv(a, v) }}",
        **WEIGHTS,
    )
    cli("build model.onnx -o m.trtb --precision fp16 --plugins conv")
    report = cli("inspect m.trtb").stdout
    assert "Convolutions: 1 of 2 fused, with 3 layout changes" in report
    assert "own (Conv)  its weights are not constant" in report
    for flags in ("--precision fp16", "--plugins conv"):
        assert "0 of 2 fused" in cli(f"build model.onnx -o m.trtb {flags}").stdout
