"""Fusions whose tensors are also measured, viewed, converted or read in a subgraph."""

import numpy as np
import pytest

from tests import models
from tests.compiler.units import unit_of
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.structure import reads
from trtbuild.shapes.ranges import Range


def expect_sorted(done, unit):
    places = {node: place for place, node in enumerate(unit.model.graph)}
    for node, place in places.items():
        makers = filter(None, (value.producer() for value in reads(node)))
        assert all(places[maker] < place for maker in makers), done.name


def kernels(text, feed, **weights):
    """Our operators, for batches of 1 to 8. It fails if the answers change."""
    normalise(model := load_model(models.save(text, **weights)).ir)
    expected = Executor(model, literal=True).run(feed)
    profile = {
        key: Range((1, *x.shape[1:]), x.shape, (8, *x.shape[1:])) if x.ndim else Range.exactly(())
        for key, x in feed.items()
    }
    unit = unit_of(model, profile, precision="fp16", plugins="all")
    model = run_passes(unit, observe=expect_sorted).model
    for name, actual in Executor(model, literal=True).run(feed).items():
        assert models.relative_error(actual, expected[name]) < 3e-3
    return [node.op_type.removeprefix("Trtbuild") for node in model.graph if node.domain]


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(v, b)  p, q = Split<axis=-1>(a)  g = Sigmoid(p)  y = Mul(g, q)",
        "s = Shape(v)  e = Expand(b, s)  y = Add(v, e)",
    ],
    ids=["halves", "residual of its shape"],
)
def test_a_product_with_a_view_after_it(body):
    text = f"(float[N,16] x) => (float[N,1,C] y) {{ h = MatMul(x, w)  v = Reshape(h, to)  {body} }}"
    weights = {"w": noise(16, 32, scale=0.3), "b": noise(32), "to": [-1, 1, 32]}
    assert "Linear" in kernels(text, {"x": noise(3, 16)}, **weights)


def test_a_product_takes_nothing_from_a_branch():
    text = """(float16[N,16] x, bool c) => (float16[N,1,16] y) {
        h = MatMul(x, w)
        y = If(c) <
            then_branch = t () => (float16[N,1,16] a) {
                v = Reshape(h, to)  u = Reshape(x, to)  e = Exp(u)  a = Add(v, e)
            },
            else_branch = e () => (float16[N,1,16] b) { b = Reshape(x, to) }
        >
    }"""
    feed = {"x": noise(3, 16).astype(np.float16), "c": np.array(True)}
    weights = {"w": noise(16, 16, scale=0.3).astype(np.float16), "to": [-1, 1, 16]}
    assert "Linear" in kernels(text, feed, **weights)


def test_a_convolution_that_is_measured_before_its_excitation():
    text = """(float[N,16,8,8] x) => (float[N,16,8,8] y, float[N,16] z) {
        c = Conv<pads=[1,1,1,1], group=16>(x, w)  s = Shape<end=2>(c)  z = Expand(one, s)
        g = GlobalAveragePool(c)  a = Conv(g, w1)  r = Relu(a)  b = Conv(r, w1)  t = Sigmoid(b)
        y = Mul(c, t)
    }"""
    weights = {"w": noise(16, 1, 3, 3, scale=0.3), "w1": noise(16, 16, 1, 1, scale=0.3), "one": 1.0}
    assert "ExcitedConv" in kernels(text, {"x": noise(2, 16, 8, 8)}, **weights)


@pytest.mark.parametrize(("name", "dtype", "to"), [("int64", np.int64, 7), ("double", float, 11)])
def test_a_lookup_that_is_summed_in_another_type(name, dtype, to):
    text = f"""(int64[N] ids, {name}[N,32] x) => ({name}[N,32] y) {{
        rows = Gather(table, ids)  c = Cast<to={to}>(rows)  y = Add(c, x)
    }}"""
    feed = {"ids": np.arange(4), "x": np.ones((4, 32), dtype)}
    assert "Embedding" in kernels(text, feed, table=np.rint(noise(8, 32, scale=9)) + 0.5)


def test_a_clip_to_the_range_of_fp16_is_not_the_identity():
    text = "(float16[N,8,4,4] x) => (float16[N,8,4,4] y) { c = Conv(x, w)  y = Clip(c, , top) }"
    feed, w = {"x": np.full((1, 8, 4, 4), 2e4, np.float16)}, np.ones((8, 8, 1, 1), np.float16)
    with np.errstate(over="ignore"):
        assert "Conv" in kernels(text, feed, w=w, top=np.float16(65504))


@pytest.mark.parametrize(("rest", "is_rotary"), [("Identity(@p)", True), ("Add(@p, @p)", False)])
def test_a_partial_rotation_must_leave_the_other_columns(rest, is_rotary):
    turn = f"""@r, @p = Split<axis=-1>(@)  @a, @b = Split<axis=-1>(@r)  @n = Neg(@b)
        @t = Concat<axis=-1>(@n, @a)  @c = Mul(@r, cos)  @s = Mul(@t, sin)  @u = Add(@c, @s)
        @d = {rest}  @o = Concat<axis=-1>(@u, @d)"""
    text = f"""(float[N,2,4,16] q, float[N,2,4,16] k) => (float[N,2,4,16] y) {{
        {turn.replace("@", "q")}  {turn.replace("@", "k")}  keys = Transpose<perm=[0,1,3,2]>(ko)
        s = MatMul(qo, keys)  p = Softmax(s)  y = MatMul(p, k)
    }}"""
    feed = {name: noise(2, 2, 4, 16, seed=ord(name), scale=0.3) for name in "qk"}
    assert ("Rotary" in kernels(text, feed, cos=noise(4, 8), sin=noise(4, 8, seed=1))) == is_rotary


def test_a_folded_mean_of_constants_is_summed_in_fp32():
    """In FP16, 2048 + 1 is 2048."""
    text = "(float[N,2] x) => (y) { mean = ReduceMean<axes=[0]>(w)  y = Mul(x, mean) }"
    assert kernels(text, {"x": noise(2, 2)}, w=np.ones((4000, 2), np.float32)) == ["Chain"]
