import logging

import numpy as np
import pytest

import trtbuild
from tests.compiler.passes.legalise.ort_models import Case, feeds, levels, weights
from tests.models import heavy_types, noise
from trtbuild.compiler.analysis.matching import explanation

X = (32,)
W = weights(w=(32, 32), w3=(32, 96), b3=96, g=32, b=32, c=32)
ANGLES = np.outer(np.arange(40), 0.7 ** np.arange(8)).astype(np.float32)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def lengths(b, s):
    return np.int32([s - 2 * n for n in range(b)])


def padding(b, s, past=0):
    return np.int32(np.arange(s + past) < lengths(b, s)[:, None] + past)


def cache(*lead, heads=2, size=16, seed=7):
    return lambda b, s: noise(*lead, b, heads, s - 3, size, seed=seed)


def pictures(channels=4, seed=0):
    return lambda b, s: noise(b, channels, s + 2, 6, seed=seed)


def attention(settings="", inputs="", outputs="float y", **makers):
    names = outputs.replace("float ", "")
    body = f"{names} = ms.Attention<num_heads=2{settings}>(x, w3, b3{inputs})"
    return Case(body, feeds(x=X, **makers), W, outputs)


def multi_head(settings="", inputs="", outputs="float y", **makers):
    names = outputs.replace("float ", "")
    body = f"{names} = ms.MultiHeadAttention<num_heads=2{settings}>(q, k, v{inputs})"
    return Case(body, feeds(**{"q": X, "k": X, "v": X} | makers), W, outputs)


def group_query(settings="", inputs="", packed=False, room=None):
    """A padded prompt, a further chunk, and a step of texts whose lengths differ."""
    made = []
    for b, s, past, ends in ((1, 1, 0, [1]), (2, 5, 0, [5, 3]), (1, 3, 4, [7]), (2, 1, 6, [7, 4]), (2, 5, 7, None)):  # fmt: skip
        feed = {"q": noise(b, s, 128 if packed else 64, seed=1)}
        feed |= {} if packed else {"k": noise(b, s, 32, seed=2), "v": noise(b, s, 32, seed=3)}
        feed |= {n: noise(b, 2, room or past, 16, seed=seed) for seed, n in enumerate(("pk", "pv"))}
        total = past + s if ends else s
        feed |= {"ends": np.int32(ends or [s] * b) - 1, "mask": np.ones((b, total), np.float32)}
        optional = {"bias": noise(b, 1, s, total), "at": scattered(b, s)}
        made.append(feed | {name: x for name, x in optional.items() if name in inputs})
    body = f"""shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
        y, nk, nv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>(
            q, {", " if packed else "k, v"}, pk, pv, ends, total{inputs})"""
    return Case(body, made, TABLES | {"one": 1, "sinks": noise(4)}, "float y, float nk, float nv")


def rotary(settings, x, positions):
    return Case(
        f"y = ms.RotaryEmbedding{settings}(x, at, cos, sin)", feeds(x=x, at=positions), TABLES
    )


def scattered(b, s):
    return levels(np.int64, b, s, low=0, high=39)


def ids(high):
    return lambda b, s: levels(np.int32, b, s, low=0, high=high)


def conv(settings, more=""):
    body = f"y = ms.FusedConv<pads=[1,1,1,1], {settings}>(x, w, b{more})"
    return Case(body, feeds(x=pictures()), weights(w=(4, 4, 3, 3), b=4))


EMBEDDINGS = W | weights(words=(50, 32), places=(40, 32), kinds=(2, 32))
GROUP_NORM = """t = Transpose<perm=[0,3,1,2]>(s)  n = GroupNormalization<num_groups=4>(t, g, b)
    r = Transpose<perm=[0,2,3,1]>(n)"""
CASES = {
    "attention": attention(),
    "attention, lengths": attention("", ", m", m=lengths),
    "attention, ends and starts": attention("", ", m", m=lambda b, s: np.int32([s] * b + [*range(b)])),
    "attention, padding": attention(", mask_filter_value=-3.4e38", ", m", m=padding),
    "attention, weak mask": attention(", mask_filter_value=-2.0, scale=0.4", ", m", m=padding),
    "attention, matrix": attention("", ", m", m=lambda b, s: np.int32((noise(b, s, s) > 0) | np.eye(s, dtype=bool))),
    "attention, lengths and offsets": attention("", ", m", m=lambda b, s: np.int32([*lengths(b, s), *[1] * (2 * b + 2)])),
    "attention, Megatron's mask": Case(
        "y, now = ms.Attention<num_heads=2>(x, w3, b3, m, p)", feeds(x=X, p=cache(2), m=lambda b, s: np.tri(16, dtype="i4") * np.ones((b, 1, 1, 1), "i4")), W,
        twin="y, now = ms.Attention<num_heads=2, unidirectional=1>(x, w3, b3, , p)",
    ),
    "attention, bias": attention("", ", , , a", a=lambda b, s: noise(1, 2, s, s)),
    "attention, widths": attention(", qkv_hidden_sizes=[24,24,48]"),
    "attention, causal": attention(", unidirectional=1"),
    "attention, past": attention(", unidirectional=1", ", m, p", "float y, float now", m=lambda b, s: padding(b, s, s - 3), p=cache(2)),
    "attention, rotary": Case(
        "y = ms.Attention<num_heads=2, do_rotary=1, rotary_embedding_dim=8>(x, w3, b3)",
        feeds(x=X),
        W | {n: f(np.outer(np.arange(40), 0.1 ** np.arange(4))).astype("f") for n, f in (("cos", np.cos), ("sin", np.sin))} | {"at": [0]},
        twin="""p = MatMul(x, w3)  a = Add(p, b3)  q, k, v = Split<axis=2>(a)
        rq = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(q, at, cos, sin)
        rk = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(k, at, cos, sin)
        y = ms.MultiHeadAttention<num_heads=2>(rq, rk, v)""",
    ),
    "multi-head": multi_head("", ", b3, m, a", m=padding, a=lambda b, s: noise(b, 1, s, s)),
    "multi-head, cross": multi_head("", ", , m", q=lambda b, s: noise(b, 4, 32), v=(16,), m=lengths),
    "multi-head, cached cross": multi_head("", ", b3", k=lambda b, s: noise(b, 2, 5, 16), v=lambda b, s: noise(b, 2, 5, 16, seed=1)),
    "multi-head, causal cross": multi_head(", unidirectional=1", q=lambda b, s: noise(b, s - 2, 32)),
    "multi-head, past": multi_head(", unidirectional=1", ", b3, , , pk, pv", "float y, float nk, float nv", pk=cache(), pv=cache(seed=8)),
    "multi-head, packed": Case(
        "y = ms.MultiHeadAttention<num_heads=2>(x)",
        feeds(x=(2, 3, 8)),
        {"shape": [0, 0, 16]},
        twin="""a, b, c = Split<axis=3>(x)  q = Reshape(a, shape)  k = Reshape(b, shape)  v = Reshape(c, shape)
        y = ms.MultiHeadAttention<num_heads=2>(q, k, v)""",
    ),
    "grouped": group_query(),
    "grouped, packed": group_query(", scale=0.5, softcap=1.5", packed=True),
    "grouped, fixed cache": group_query(", local_window_size=2", room=9),
    "grouped, smooth": group_query(", smooth_softmax=1"),
    "grouped, sinks": group_query("", ", , , , bias, sinks"),
    "grouped, rotary": group_query(", do_rotary=1", ", cos, sin"),
    "grouped, positions": group_query(", do_rotary=1, rotary_interleaved=1", ", cos, sin, at"),
    "rotary": rotary("", X, scattered),
    "rotary, pairs": rotary("<interleaved=1, num_heads=2, rotary_embedding_dim=16>", (64,), scattered),
    "rotary, heads": rotary("", lambda b, s: noise(b, 3, s, 16), lambda b, s: [s]),
    "skip norm": Case(
        "n, , , s = ms.SkipLayerNormalization<epsilon=0.1>(x, z, g, b, c)  y = ms.SkipLayerNormalization(n, x, g)",
        feeds(x=X, z=lambda b, s: noise(s, 32)), W, "float y, float s", opset=11,
    ),
    "RMS norms": Case(
        """a = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, g)  l = LayerNormalization(a, g, b)
        y, , , s = ms.SkipSimplifiedLayerNormalization(l, x, g, c)""",
        feeds(x=X), W, "float y, float s", opset=14,
    ),
    "RMS norm of two axes": Case("y = SimplifiedLayerNormalization<axis=2>(x, g)", feeds(x=(4, 8)), weights(g=(4, 8)), opset=18),
    "embeddings": Case(
        """e, n = ms.EmbedLayerNormalization(i, k, words, places, kinds, g, b, m)
        y = ms.Attention<num_heads=2>(e, w3, b3, n)""",
        feeds(i=ids(49), k=ids(1), m=padding), EMBEDDINGS, "float y, int32 n",
    ),
    "embeddings, positions": Case(
        "y, n, s = ms.EmbedLayerNormalization(i, , words, places, , g, b, , at)",
        feeds(i=ids(49), at=ids(39)), EMBEDDINGS, "float y, int32 n, float s",
    ),
    "GELUs": Case(
        """p = ms.Gelu(x)  q = ms.BiasGelu(p, b)  r = ms.FastGelu(q, c)  s = ms.FastGelu(r)
        t = ms.QuickGelu(s)  y = ms.QuickGelu<alpha=1.0>(t)""",
        feeds(x=X), W,
    ),
    "GELU after a product": Case("y = ms.GemmFastGelu(x, w, b)", feeds(x=X), W, twin="p = MatMul(x, w)  y = ms.FastGelu(p, b)"),
    "gated GELU": Case(
        "s = ms.BiasAdd(x, c, x)  y = ms.BiasSplitGelu(s, b)", feeds(x=X), W,
        twin="p = Sum(x, c, x, b)  l, r = Split<axis=2>(p)  e = ms.Gelu(r)  y = Mul(l, e)",
    ),
    "products": Case(
        "p = ms.FusedMatMul<transB=1, alpha=0.5>(x, w)  y = ms.FusedMatMul<transA=1>(p, x)", feeds(x=X), W
    ),
    "products, batch last": Case(
        "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)", feeds(x=(2, 8), z=(2, 8))
    ),
    "Gemm": Case(
        """p = ms.FusedGemm<transB=1, beta=0.5, activation="LeakyRelu", activation_alpha=0.2>(x, w, b)
        y = ms.FusedGemm<activation="Tanh">(p, w)""",
        feeds(x=lambda b, s: noise(s, 32)), W,
    ),
    "Conv, Relu": conv('activation="Relu"', ", x"),
    "Conv, Clip": conv('activation="Clip", activation_params=[-0.5, 1.0]'),
    "Conv, HardSigmoid": conv('activation="HardSigmoid", activation_params=[0.3, 0.4]'),
    "Conv, NHWC": Case(
        "y = ms.NhwcConv<strides=[1,2], group=2>(x, w, b)", feeds(x=(7, 4)), weights(w=(6, 2, 3, 2), b=6),
        twin="""t = Transpose<perm=[0,3,1,2]>(x)  u = Transpose<perm=[0,3,1,2]>(w)
        c = Conv<strides=[1,2], group=2>(t, u, b)  y = Transpose<perm=[0,2,3,1]>(c)""",
    ),
    "group norm": Case(
        "y = ms.GroupNorm<groups=4, activation=1>(s, g, b)", feeds(s=(3, 32)), W, opset=21,
        twin=f"{GROUP_NORM}  e = Sigmoid(r)  y = Mul(r, e)",
    ),
    "skip group norm": Case(
        "y, s = ms.SkipGroupNorm<groups=4, activation=0>(x, g, b, z, c)",
        feeds(x=(3, 32), z=lambda b, s: noise(b, 32)), W | {"axes": [1, 2]}, "float y, float s", 21,
        twin=f"u = Unsqueeze(z, axes)  s = Sum(x, u, c)  {GROUP_NORM}  y = Identity(r)",
    ),
    "alias": Case("y = ms.Trilu<upper=0>(x)", feeds(x=X), opset=13),
}  # fmt: skip

ENCODER = Case(
    """a = ms.Attention<num_heads=2>(x, w3, b3, m)  n = ms.SkipLayerNormalization(a, x, g, b)
    f = ms.FusedMatMul<transB=1>(n, w)  y = ms.BiasGelu(f, c)""",
    feeds(x=X, m=padding),
    W,
)


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_the_answers(name):
    assert CASES[name].check_rewrite().report.legalised


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 3e-3), ("fp16", 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_a_stock_plan_gives_the_answers(name, precision, tolerance):
    CASES[name].check_engine(precision, tolerance)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("fp16", "float16")])
def test_an_optimised_encoder_builds_as_a_stock_plan(precision, dtype):
    manifest = ENCODER.build(precision=precision, save_onnx="saved.onnx")
    assert manifest.checked.samples == 2 and not manifest.checked.unchecked
    assert heavy_types("saved.onnx") == {dtype}


@pytest.mark.parametrize("name", ["attention, past", "multi-head", "grouped"])
def test_our_attention_takes_the_rewritten_blocks(name):
    manifest = CASES[name].build("m.trtb", plugins="attention", precision="fp16")
    assert manifest.fusions["attention"] == 1 and not manifest.checked.dropped


def loud_scores():
    """Its inputs and outputs are far inside FP16's range, and its scores are outside."""
    body = "y = ms.MultiHeadAttention<num_heads=2>(x, x, x)"
    return Case(body, feeds(x=lambda b, s: noise(b, s, 32, scale=200)))


def test_scores_that_would_overflow_stay_in_fp32():
    collected = trtbuild.collect(path := loud_scores().save(), loud_scores().feeds, "r.pbtxt")
    assert collected.statistics.magnitudes["y/inside/scores"] > 65504
    trtbuild.build(path, "m.engine", ranges="r.pbtxt", precision="fp16", save_onnx="saved.onnx")
    with trtbuild.load("saved.onnx") as session:
        loud_scores().assert_answers(session.run, 2e-3)


def test_inner_tensors_that_were_not_collected_are_not_trusted(caplog):
    with caplog.at_level(logging.WARNING):
        unit = loud_scores().legalised(magnitudes={"x": 800.0, "y": 800.0}, precision="fp16")
    assert unit.magnitudes["y/inside/scores"] == np.inf and "collect again" in caplog.text


def test_a_node_that_is_named_for_fp32_keeps_all_its_parts_there():
    case = Case("[block] " + CASES["attention"].body, feeds(x=X), W)
    case.build(precision="fp16", keep_fp32=["block"], save_onnx="saved.onnx")
    assert heavy_types("saved.onnx") == {"float32"}


def test_a_form_with_no_rewrite_is_left_with_its_reason():
    (node,) = attention(", past_present_share_buffer=1").legalised().model.graph
    assert "it has the attribute past_present_share_buffer" in explanation(node)


def test_a_total_length_that_is_an_input_becomes_a_shape_input():
    case = group_query()
    case.body = case.body[case.body.index("y, nk") :]
    for feed in case.feeds:
        feed["total"] = np.array(feed.pop("mask").shape[1], np.int32)
    manifest = case.build()
    assert manifest.checked.cpu_error < 1e-5 and manifest.profiles[0]["total"].values


@pytest.mark.parametrize("name", ["attention, padding", "RMS norms", "GELUs", "grouped, rotary"])
def test_a_model_in_fp16_is_rewritten_in_fp16(name):
    def halved(arrays):
        return {n: np.float16(x) if np.asarray(x).dtype == "f" else x for n, x in arrays.items()}

    case = CASES[name]
    outputs = case.outputs.replace("float", "float16")
    made = Case(case.body, [*map(halved, case.feeds)], halved(case.weights), outputs, 17, 3e-3)
    assert made.check_rewrite().report.legalised


def test_a_deep_model_that_declares_no_shapes_is_rewritten_whole():
    layers = (f"h{n + 1} = ms.QuickGelu<alpha=9.0>(h{n})" for n in range(70))
    case = Case(" ".join(layers), feeds(h0=X), outputs="float h70")
    assert case.check_rewrite().report.legalised == {"com.microsoft.QuickGelu": 70}
