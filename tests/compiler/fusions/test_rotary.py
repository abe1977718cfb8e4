"""What leads up to attention: merged products, norms on q and k, rotary embeddings and a cache."""

import numpy as np
import onnx_ir as ir
import pytest

from tests import models, mutants
from tests.compiler.units import named, unit_of
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.operators import operator_of
from trtbuild.shapes.ranges import Range

# Each turns @x into @r, with tables that are `entries` wide.
HALVES = """@a, @b = Split<axis=-1, num_outputs=2>(@x)  @n = Neg(@b)  @t = Concat<axis=-1>(@n, @a)
    @c = Mul(@x, cos)  @s = Mul(sin, @t)  @r = Add(@c, @s)"""
PRODUCTS = """@ac = Mul(@a, cos)  @bs = Mul(@b, sin)  @bc = Mul(@b, cos)  @as = Mul(@a, sin)
    @f = Sub(@ac, @bs)  @g = Add(@as, @bc)"""
PARTIAL = f"""@a, @b, @rest = Split<axis=3>(@x, partial) {PRODUCTS}
    @r = Concat<axis=3>(@f, @g, @rest)"""
PAIRS = f"""@a = Slice(@x, zero, end, last, two)  @b = Slice(@x, one, end, last, two) {PRODUCTS}
    @u = Unsqueeze(@f, last)  @w = Unsqueeze(@g, last)  @p = Concat<axis=4>(@u, @w)
    @r = Reshape(@p, whole)"""
NODE = "@r = RotaryEmbedding<interleaved=1, rotary_embedding_dim=8>(@x, cosines, sines)"
CONTRIB = "@r = com.microsoft.RotaryEmbedding(@x, zero, table, other)"
NORM = "@x = RMSNormalization<epsilon=1e-6>(@h, @scale)"


def model(turn, entries=16, norm="@x = Identity(@h)", key_heads=2, cache=False, length="S"):
    def heads(name):
        split = (
            "@m = MatMul(x, @weights)  @z = Reshape(@m, @heads)  @h = Transpose<perm=[0,2,1,3]>(@z)"
        )
        return (split + (" @r = Identity(@h)" if name == "v" else f" {norm} {turn}")).replace(
            "@", name
        )

    past, present = (f"float[B,{key_heads},{n},16]" for n in "PT")
    joined = "k = Concat<axis=2>(pk, kr)  v = Concat<axis=2>(pv, vr)"
    models.save(
        f"""(float[B,{length},24] x, float[B,{length},{entries}] cosines, float[B,{length},{entries}] sines
        {f", {past} pk, {past} pv" * cache})
        => (float[B,4,{length},16] y {f", {present} k, {present} v" * cache}) {{
        cos = Unsqueeze(cosines, one)  sin = Unsqueeze(sines, one)  {" ".join(map(heads, "qkv"))}
        {joined if cache else "k = Identity(kr)  v = Identity(vr)"}  y = Attention(qr, k, v) }}""",
        opset=23,
        **{f"{n}weights": noise(24, 16 * (4 if n == "q" else key_heads), seed=ord(n), scale=0.2) for n in "qkv"},
        **{f"{n}heads": [0, 0, 4 if n == "q" else key_heads, 16] for n in "qkv"},
        **{name: noise(16, seed=len(name)) for name in ("qscale", "kscale", "bias")},
        zero=[0], one=[1], two=[2], last=[-1], end=[99], whole=[0, 0, 0, 16],
        partial=[3, 3, 10], table=noise(40, 8), other=noise(40, 8, seed=1),
    )  # fmt: skip
    feeds = []
    for batch, rows, earlier in ((1, 2, 3), (3, 7, 9)):
        rows = rows if length == "S" else length
        feed = {"x": noise(batch, rows, 24)}
        feed |= {n: noise(batch, rows, entries, seed=len(n)) for n in ("cosines", "sines")}
        feed |= {
            n: noise(batch, key_heads, earlier, 16, seed=ord(n[1])) for n in ("pk", "pv") * cache
        }
        feeds.append(feed)
    return feeds


def fused(feeds):
    """Fail if the answers change, and return the number of products and the `Rotary`, if any."""
    normalise(graph := load_model("model.onnx").ir)
    expected = [Executor(graph, literal=True).run(feed) for feed in feeds]
    profile = {name: Range(x.shape, x.shape, feeds[1][name].shape) for name, x in feeds[0].items()}
    passes = named("legalise-contrib", "fuse-norms", "simplify", "fuse-attention")
    graph = run_passes(unit_of(graph, profile, plugins="attention,norm"), passes).model
    for feed, wanted in zip(feeds, expected, strict=True):
        for name, found in Executor(graph, literal=True).run(feed).items():
            np.testing.assert_allclose(found, wanted[name], atol=5e-5)
    kinds = {node.op_type: operator_of(node) for node in graph.graph}
    assert "TrtbuildAttention" in kinds
    assert "TrtbuildRotary" not in kinds or not kinds.keys() & {"Mul", "TrtbuildNorm"}
    return sum(node.op_type == "MatMul" for node in graph.graph), kinds.get("TrtbuildRotary")


@pytest.mark.parametrize(
    ("turn", "entries", "width", "interleaved"),
    [
        (HALVES, 16, 16, False),
        (PARTIAL, 3, 6, False),
        (PAIRS, 8, 16, True),
        (NODE, 4, 8, True),
        (CONTRIB, 8, 16, False),
    ],
    ids=["halves", "partial", "pairs", "node", "contrib"],
)
def test_each_spelling_is_one_product_and_one_kernel(turn, entries, width, interleaved):
    products, rotary = fused(model(turn, entries, NORM))
    assert (products, rotary.heads, rotary.norm) == (1, (0, 4, 4, 2), "rms")
    assert (rotary.width, rotary.interleaved) == (width, interleaved)


def test_a_layer_norm_without_a_rotation():
    _, rotary = fused(model("@r = Identity(@x)", norm="@x = LayerNormalization(@h, @scale, bias)"))
    assert (rotary.width, rotary.norm) == (0, "layer")


@pytest.mark.parametrize(("key_heads", "length"), [(2, "S"), (1, "S"), (4, 1), (1, 1)])
def test_new_keys_are_turned_before_they_join_a_cache(key_heads, length):
    products, rotary = fused(model(HALVES, key_heads=key_heads, cache=True, length=length))
    assert (products, rotary.width) == (1, 16)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Neg(@b)", "Identity(@b)"),
        ("(@n, @a)", "(@a, @n)"),
        ("Add(@c, @s)", "Sub(@c, @s)"),
        ("Mul(@x, cos)", "Mul(@h, cos)"),
        ("Mul(@x, cos)", "Mul(@x, @scale)"),
    ],
)
def test_what_is_nearly_a_rotation_is_left(old, new):
    assert fused(model(HALVES.replace(old, new), norm="@x = Relu(@h)"))[1] is None


def test_norms_that_differ_for_q_and_k_are_left():
    feeds = model("@r = Identity(@x)", norm=NORM)
    graph = load_model("model.onnx").ir
    next(n for n in graph.graph if n.op_type == "RMSNormalization").attributes.pop("epsilon")
    ir.save(graph, "model.onnx")
    assert fused(feeds)[1] is None


@pytest.mark.full
@pytest.mark.parametrize(
    ("turn", "entries", "cache"),
    [(HALVES, 16, True), (PARTIAL, 3, False), (PAIRS, 8, False), (NODE, 4, True)],
    ids=["halves", "partial", "pairs", "node"],
)
def test_mutants_keep_their_answers(turn, entries, cache, monkeypatch):
    def graph():
        return "model.onnx", model(turn, entries, NORM, cache=cache)

    monkeypatch.setitem(mutants.GRAPHS, turn, graph)
    ran = [mutants.check_mutant(turn, seed, [("fp32", "attention,norm")]) for seed in range(40)]
    assert sum(ran) >= 10
