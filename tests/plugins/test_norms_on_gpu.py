import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from tests.operators import assert_same
from tests.plugins.kernels import directly
from trtbuild.plugins.norm import Embedding, GroupNorm, Norm
from trtbuild.plugins.norm.rows import BFLOAT16

pytestmark = pytest.mark.gpu
TYPES = (np.float16, np.float32, BFLOAT16)
WIDTHS = (1, 2, 7, 24, 64, 96, 100, 200, 768, 770, 1000, 2047, 5120, 12296, 16384, 32767, 32768)


def check(operator, arrays):
    assert_same(directly(operator, arrays), operator.reference(*arrays))


@pytest.mark.parametrize(("number", "width"), [*enumerate(WIDTHS)])
def test_every_width(number, width):
    random = np.random.default_rng(width)
    x, residual = (noise(37, width, seed=n).astype(TYPES[(number + n) % 3]) for n in range(2))
    centred, has_residual, is_constant = (bool(n) for n in random.integers(0, 2, 3))
    norm = Norm(
        1e-3, centred, has_residual, has_scale=True, has_bias=True, constant_weights=is_constant,
        to=np.dtype(TYPES[number // 3 % 3]).name, sum_to="same" if has_residual else "none",
    )  # fmt: skip
    check(norm, [x, *[residual] * has_residual, noise(width, seed=2), noise(width, seed=3)])


@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 5, 7), (3, 1, 7)), ((2, 1, 5, 1), (1, 3, 1, 7)), ((), (4, 9)), ((0, 5), (1, 5))],
)
def test_either_operand_broadcasts(shapes):
    arrays = [noise(*shape, 24, seed=len(shape)) for shape in shapes]
    check(Norm(has_residual=True, sum_to="same"), arrays)


def test_a_large_mean_costs_no_digits_and_a_nan_stays_in_its_row():
    x = np.float16(noise(9, 768) * 4 + 3000)
    x[4, 100] = np.nan
    check(Norm(), [x])
    assert np.isnan(directly(Norm(), [x])[0]).any(1).tolist() == [n == 4 for n in range(9)]


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 33, 31, 320), 32), ((1, 150, 150, 64), 64), ((3, 50, 96), 1), ((70, 9, 9, 256), 32),
        ((2, 700, 30), 6), ((2, 4096), 1), ((1, 300, 4072), 4072), ((2, 0, 16), 2),
    ],
)  # fmt: skip
def test_group_norms(shape, groups):
    x = np.float16(noise(*shape) + 3 * noise(shape[0], *[1] * (len(shape) - 2), shape[-1]))
    check(GroupNorm(groups, activation="relu"), [x, noise(shape[-1]), noise(shape[-1], seed=1)])


def test_three_lookups_and_a_residual():
    ids = np.random.default_rng(0).integers(-19, 19, (3, 4, 33))
    tables = np.float16(noise(3, 19, 1032))
    own = [x for pair in zip(ids, tables, strict=True) for x in pair]
    check(Embedding(has_residual=True, gains=(1.0, 2.0, 3.0)), [*own, noise(4, 1, 1032)])


def test_an_id_out_of_range_fails_the_call():
    model = models.save(
        "(int64[N,S] ids) => (float[N,S,64] y) { e = Gather(w, ids)  y = LayerNormalization(e, g) }",
        w=noise(50, 64),
        g=noise(64),
    )
    good = np.array([[0, 49, -50]])
    trtbuild.build(model, "m.trtb", data=[good], precision="fp16", plugins="norm")
    assert trtbuild.verify("m.trtb", [good], model=model)
    with trtbuild.load("m.trtb") as session:
        for bad in (50, -51, 2**32):
            with pytest.raises(trtbuild.InputError, match="out of range for its embedding table"):
                session.run({"ids": np.array([[0, bad, 1]])})
        assert np.isfinite(session.run({"ids": good})["y"]).all()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_group_norm_between_convolutions_keeps_their_layout(precision):
    model = models.save(
        """(float[N,64,H,W] x) => (float[N,64,H,W] y) {
            c = Conv<pads=[1,1,1,1]>(x, w)  r = Reshape(c, groups)  i = InstanceNormalization(r, g, g)
            s = Shape(c)  n = Reshape(i, s)  m = Mul(n, scale)  a = Add(m, scale)  t = Sigmoid(a)
            u = Mul(a, t)  y = Conv<pads=[1,1,1,1]>(u, w) }""",
        w=noise(64, 64, 3, 3, scale=0.05), groups=[0, 8, -1], g=noise(8), scale=noise(64, 1, 1),
    )  # fmt: skip
    feeds = [noise(1, 64, 7, 9), noise(2, 64, 33, 31)]
    manifest = trtbuild.build(model, "m.trtb", data=feeds, precision=precision, plugins="all")
    names = " ".join(segment.operator or segment.kind for segment in manifest.segments)
    assert "TrtbuildConv TrtbuildGroupNorm TrtbuildConv" in names
    assert trtbuild.verify("m.trtb", feeds, model=model)
