import numpy as np
import onnx
import pytest

import trtbuild
from benchmarks import zoo
from tests import models
from tests.models import heavy_types, noise
from tests.plugins.test_operators import needs_plugins

pytest.importorskip("torch")
from tests.attention_models import export

SPELLINGS = {  # The operator's layout, mask, causal and padded.
    "added": ("bs3hd", "none", 0, 1),
    "split filled": ("bs3hd", "replace", 0, 0),
    "packed": ("bs3hd", "none", 0, 0),
    "chunked triangle": ("bs3hd", "none", 1, 0),
    "interleaved relative added": ("bsh3d", "bias", 0, 1),
    "triangle added": ("bs3hd", "none", 1, 1),
    "folded": ("bs3hd", "none", 0, 1),
    "sdpa masked": ("bs3hd", "none", 0, 1),
    "sdpa causal packed": ("bs3hd", "none", 1, 0),
    "sdpa cross": ("bshd,bshd,bshd", "none", 0, 0),
    "rotated bare": (None, "none", 0, 0),
    "module": ("sb3hd", "none", 0, 1),
}


def fused(model, feeds, output="m.trtb", **options):
    manifest = trtbuild.build(
        model, output, data=feeds, plugins="attention", save_onnx="m.onnx", **options
    )
    assert trtbuild.verify("m.onnx", feeds, model=model)
    return manifest


def nodes(kind):
    return [node for node in onnx.load("m.onnx").graph.node if node.op_type == kind]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("how", SPELLINGS)
def test_each_spelling_from_both_exporters(how, dynamo):
    manifest = fused("model.onnx", export(how, dynamo))
    assert manifest.coverage["attention"].left == {}
    assert "".join(segment.kind[0] for segment in manifest.segments) == "tkt"
    found = manifest.segments[1].attributes
    for name, wanted in zip(("layout", "mask", "causal", "padded"), SPELLINGS[how], strict=True):
        assert wanted in (None, found[name])
    assert not nodes("Softmax")
    if how not in ("module", "rotated bare"):
        assert not nodes("Transpose")
        assert len(nodes("MatMul")) == (3 if "cross" in how else 2)


@pytest.mark.parametrize("how", ["sdpa masked", "sdpa causal", "sdpa cross"])
def test_onnxs_own_node_as_exported(how):
    feeds = export(how, True, opset=23)
    assert "Attention" in [node.op_type for node in onnx.load("model.onnx").graph.node]
    assert fused("model.onnx", feeds, precision="fp16").fusions["attention"] == 1
    assert not nodes("Transpose")


def onnxs_own():
    model = models.save(
        """(float[B,S,128] q, float[B,T,64] k, float[B,T,64] v, bool[B,1,S,T] m) => (float[B,S,128] y) {
        y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, m) }""",
        opset=23,
    )
    mask = noise(2, 1, 5, 9) > 0
    mask[0, 0, 3] = False
    return model, [
        {"q": noise(2, 5, 128), "k": noise(2, 9, 64), "v": noise(2, 9, 64, seed=1), "m": mask}
    ]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("how", SPELLINGS)
def test_each_spelling_is_fused_by_tensorrt_and_all_in_fp16(how, dynamo):
    feeds = export(how, dynamo)
    manifest = trtbuild.build(
        "model.onnx", "m.engine", data=feeds, precision="fp16", save_onnx="m.onnx"
    )
    assert trtbuild.verify("m.onnx", feeds, model="model.onnx")
    assert list(manifest.coverage["attention"].by_tensorrt.values()) == [True]
    assert (heavy_types("m.onnx"), manifest.fp32_share) == ({"float16"}, 0)


def test_onnxs_own_node_with_shared_heads_and_an_empty_row():
    assert [segment.kind for segment in fused(*onnxs_own()).segments][-1] == "kernel"


def test_auto_builds_onnxs_own_node_in_fp32_as_a_stock_plan():
    model, feeds = onnxs_own()
    assert not trtbuild.build(model, "m.engine", data=feeds, save_onnx="m.onnx").has_plugins
    assert trtbuild.verify("m.onnx", feeds, model=model)


@pytest.mark.parametrize(
    ("how", "why"), [("shown", "probabilities are used elsewhere"), ("capped", "(Tanh)")]
)
def test_a_block_that_cannot_be_fused_builds_and_says_why(how, why, cli):
    models.samples(export(how, False))
    for command in (
        "build model.onnx --data data --plugins attention -o m.engine",
        "inspect m.engine",
    ):
        report = cli(command).stdout
        assert "Attention blocks: 0 of 1 fused" in report
        assert why in report


def test_auto_keeps_tensorrts_own():
    feeds = export("added", False)
    for output in ("m.engine", "m.trtb"):
        manifest = trtbuild.build("model.onnx", output, data=feeds, precision="fp16")
        assert (manifest.fusions["attention"], manifest.coverage["attention"].found) == (0, 1)


def test_a_projection_that_would_overflow_stays_in_fp32():
    feeds = [feed | {"x": feed["x"] * 1e5} for feed in export("added", False)]
    trtbuild.build(
        "model.onnx", "m.trtb", data=feeds, precision="fp16", plugins="all", save_onnx="m.onnx"
    )
    assert all(np.isfinite(y).all() for y in trtbuild.load("m.onnx").run(feeds[0]).values())


@needs_plugins
@pytest.mark.hub
@pytest.mark.parametrize(("precision", "output"), [("fp16", "m.engine"), ("bf16", "m.trtb")])
def test_minilm(precision, output):
    from examples.text_embedding.samples import load_data

    manifest = fused(zoo.minilm(), list(load_data())[::9], output, precision=precision)
    assert manifest.fusions["attention"] == manifest.coverage["attention"].found == 6
    assert (len(nodes("MatMul")), nodes("Transpose")) == (6 * 4, [])
    for segment in (segment for segment in manifest.segments if segment.kind == "kernel"):
        assert [operand.dtype for operand in segment.operands] == ["bfloat16", "float32"]


@needs_plugins
@pytest.mark.full
@pytest.mark.parametrize(("name", "blocks"), [("vit", 12), ("rec", 2)])
def test_full_size(name, blocks):
    model = zoo.vit() if name == "vit" else zoo.ocr(name)
    pixels = zoo.photographs(224, 224) * 2 - 1
    feeds = (
        [pixels[:1], pixels[1:3]] if name == "vit" else [zoo.page(1, 48, 320), zoo.page(2, 48, 640)]
    )
    manifest = fused(model, feeds, "m.engine", precision="fp16")
    assert manifest.fusions["attention"] == manifest.coverage["attention"].found == blocks
    assert len(nodes("Softmax")) == (name == "rec")


@pytest.mark.parametrize(
    ("scales", "count"),
    [
        ([[[3]], [[40]], [[9]]], 1),
        ([[[3]], [[-4]], [[9]]], 0),
        ([[[1e-3]], [[40]], [[9]]], 0),
        ([[[3, 4, 5, 6, 7]]], 0),
    ],
)
def test_cosine_attention_with_a_scale_for_each_head(scales, count):
    unit = "{0}n = ReduceL2<axes=[-1]>({0})  {0}c = Clip({0}n, eps)  {0}u = Div({0}, {0}c)"
    model = models.save(
        f"""(float[B,3,5,16] q, float[B,3,5,16] k) => (float[B,3,5,16] y) {{
        {unit.format("q")}  {unit.format("k")}  t = Transpose<perm=[0,1,3,2]>(ku)
        s = MatMul(qu, t)  m = Mul(scales, s)  p = Softmax(m)  y = MatMul(p, k) }}""",
        eps=1e-12,
        scales=np.float32(scales),
    )
    feeds = [{"q": noise(n, 3, 5, 16), "k": noise(n, 3, 5, 16, seed=1)} for n in (1, 3)]
    feeds[0]["q"][0, 0, 0] = 0
    manifest = fused(model, feeds, precision="fp16")
    assert manifest.fusions.get("attention", 0) == count and not manifest.fp32_share
