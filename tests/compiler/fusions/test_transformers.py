import math

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.models import heavy_types, noise
from trtbuild.compiler.passes import gelu
from trtbuild.plugins import headers

pytest.importorskip("transformers")
from tests import transformer_models

QUICK = {
    ("qwen3", True),
    *((kind, False) for kind in ("bert", "gpt2", "t5", "mistral")),
}


def built(feeds, output="m.engine", model="model.onnx", **options):
    options = {"precision": "fp16"} | options
    manifest = trtbuild.build(model, output, data=feeds, save_onnx="m.onnx", **options)
    assert trtbuild.verify("m.onnx", feeds, model=model)
    return manifest


def kinds():
    return [node.op_type for node in onnx.load("m.onnx").graph.node]


@pytest.mark.parametrize(
    ("kind", "dynamo"),
    [
        pytest.param(kind, dynamo, marks=() if (kind, dynamo) in QUICK else pytest.mark.full)
        for kind in transformer_models.TEXT
        for dynamo in (False, True)
    ],
)
def test_every_softmax_attention_and_projection_takes_fp16(kind, dynamo):
    feeds = transformer_models.text(kind, dynamo)
    stock = built(feeds)
    assert heavy_types("m.onnx") == {"float16"}
    assert list(stock.coverage["attention"].by_tensorrt.values()) == [True, True]
    assert "box decoding" not in stock.kept_in_fp32
    ours = built(feeds, "m.trtb", plugins="attention")
    assert heavy_types("m.onnx") == {"float16"}
    assert max(stock.fp32_share, ours.fp32_share) < 1e-3
    blocks = [
        s.attributes for s in ours.segments if getattr(s, "operator", "") == "TrtbuildAttention"
    ]
    assert len(blocks) == 2
    if kind not in ("deberta-v2", "gpt_neo"):  # Their masks are more than a band and padding.
        assert all(block["padded"] and block["mask"] in ("none", "bias") for block in blocks)
        assert blocks[0]["causal"] == (kind in ("gpt2", "qwen3", "mistral", "bloom"))


def test_grouped_keys_are_not_repeated():
    manifest = built(transformer_models.text("qwen3", False), "m.trtb", plugins="attention")
    assert [spec.shape for spec in manifest.kernels[0].inputs[:2]] == [
        (3, 24, 4, 32),
        (3, 24, 2, 32),
    ]


def test_a_named_node_of_a_block_stays_in_fp32():
    feeds = transformer_models.text("bert", False)
    nodes = onnx.load("model.onnx").graph.node
    names = [next(n.name for n in nodes if part in n.name) for part in ("Softmax", "value/MatMul")]
    assert set(built(feeds, keep_fp32=names).kept_in_fp32["asked for"]) == set(names)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_detector_that_adds_positions_to_queries_and_keys(dynamo):
    manifest = built(transformer_models.detr(dynamo), "m.trtb", plugins="attention")
    assert (manifest.coverage["attention"].fused, manifest.coverage["attention"].left) == (6, {})


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.full)])
def test_no_tensor_of_rt_detr_overflows_where_it_picks_its_outermost_anchors(dynamo):
    """With no magnitudes its scores underflow and tie, so it picks the first anchors."""
    feeds = transformer_models.rt_detr(dynamo)
    shapes = {"x": feeds[1]["x"].shape}
    trtbuild.build(
        "model.onnx", "m.engine", opt_shapes=shapes, precision="fp16", save_onnx="m.onnx"
    )
    magnitudes = trtbuild.collect("m.onnx", feeds[1]).statistics.magnitudes
    assert [name for name, size in magnitudes.items() if size == np.inf] == []


def test_inspect_says_which_blocks_tensorrt_fused(cli):
    path = models.save(
        """(float[B,2,S,32] q, float[B,2,32,S] k) => (float[B,2,S,32] y, float[B,2,S,S] shown) {
        s = MatMul(q, k)  [first] p = Softmax(s)  h = MatMul(p, q)
        t = MatMul(h, k)  [second] shown = Softmax(t)  y = MatMul(shown, q) }"""
    )
    feeds = [{"q": noise(2, 2, n, 32, scale=0.3), "k": noise(2, 2, 32, n)} for n in (8, 40)]
    trtbuild.build(path, "m.engine", data=feeds, precision="fp16")
    report = " ".join(cli("inspect m.engine").stdout.split())
    assert "first (Softmax) fused by TensorRT" in report
    assert "second (Softmax) NOT fused by TensorRT" in report


def test_build_prints_the_share_in_fp32_and_warns_of_its_first_cause(cli):
    models.save(
        """(float[N,8] x) => (float[N,24] y) {
        h = MatMul(x, w)  [huge] g = Mul(h, big)  [wide] p = MatMul(g, w)  t = Tanh(p)  y = MatMul(t, v) }""",
        w=noise(8, 8),
        v=noise(8, 24),
        big=1e5,
    )
    result = cli(
        f"build model.onnx --data {models.samples([{'x': noise(4, 8)}])} --precision fp16 -o m.engine"
    )
    assert "Multiply-adds in FP32: 20.0%" in result.stdout
    warning = " ".join(result.stderr.split())
    assert "20% of the model's multiply-adds stay in FP32" in warning
    assert "at huge (Mul), which reaches wide (MatMul)" in warning


def test_the_gelu_epilogue_is_within_its_bound_everywhere():
    x = np.r_[np.linspace(-12, 12, 48001), np.geomspace(12, 1e4, 99), -np.geomspace(12, 100, 99)]
    z = x * np.polyval(gelu.COEFFICIENTS[::-1], np.minimum(x * x, gelu.CAP))
    exact = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    assert np.abs(x / 2 * (1 + np.tanh(z)) - exact).max() < 3e-5


@pytest.mark.parametrize(
    ("body", "is_rewritten"),
    [
        ("y = Gelu(a)", True),
        ("d = Div(a, root)  e = Erf(d)  p = Add(e, one)  m = Mul(a, p)  y = Mul(m, half)", True),
        ("d = Div(a, root)  e = Erf(d)  p = Add(one, e)  m = Mul(half, p)  y = Mul(m, a)", True),
        ("d = Div(a, root)  e = Erf(d)  p = Add(e, one)  m = Mul(a, half)  y = Mul(m, p)", True),
        ("d = Mul(a, half)  e = Erf(d)  p = Add(e, one)  m = Mul(a, p)  y = Mul(m, half)", False),
        ("d = Div(a, root)  e = Erf(d)  p = Add(e, half)  m = Mul(a, p)  y = Mul(m, half)", False),
        ("d = Div(a, root)  e = Erf(d)  p = Add(e, one)  m = Mul(h, p)  y = Mul(m, half)", False),
        (
            "d = Div(a, root)  e = Erf(d)  p = Add(e, one)  m = Mul(a, p)  g = Mul(m, half)  y = Add(g, e)",
            False,
        ),
    ],
)
def test_only_a_gelu_becomes_that_epilogue(body, is_rewritten):
    models.save(
        f"(float[B,S,16] x) => (float[B,S,32] y) {{ h = MatMul(x, w)  a = Add(h, b)  {body} }}",
        opset=20,
        w=noise(16, 32),
        b=noise(32),
        root=2**0.5,
        one=1.0,
        half=0.5,
    )
    built([noise(2, 5, 16), noise(1, 9, 16, scale=100)])
    assert ("Tanh" in kinds()) == is_rewritten


def test_a_patch_embedding_is_a_product_at_any_size():
    models.save(
        "(float[B,3,H,W] x) => (float[B,24,P,Q] y) { y = Conv<strides=[8,14]>(x, w, b) }",
        w=noise(24, 3, 8, 14, scale=0.1),
        b=noise(24),
    )
    built([noise(2, 3, 16, 28), noise(1, 3, 31, 47)])
    assert "Conv" not in kinds()


def test_all_plugins_need_no_cutlass(cli, monkeypatch):
    monkeypatch.setattr(headers, "has_cutlass", lambda: False)
    models.save(
        "(float[1,3,32,32] x) => (float[1,10,28,28] y) { h = Conv(x, w)  [odd] y = Conv(h, v) }",
        w=noise(16, 3, 3, 3),
        v=noise(10, 16, 3, 3),
    )
    report = cli("build model.onnx --precision fp16 --plugins all --target sm86 -o m.trtb").stdout
    assert "Convolutions: 2 of 2 fused" in report
