"""Each tiling of the quantised products, on problems with more tiles than multiprocessors."""

import numpy as np
import pytest

from tests.models import relative_error
from tests.operators import assert_near_levels, tensors
from tests.plugins.kernels import directly
from trtbuild.gpu.driver import Context
from trtbuild.plugins.kernel import current_device
from trtbuild.plugins.levels import as_floats, quantised
from trtbuild.plugins.quantised import QuantisedConv, QuantisedLinear
from trtbuild.plugins.quantised.tiling import tilings

pytestmark = pytest.mark.gpu
FP8 = "float8_e4m3fn"
PROCESSORS = 8
"""As the tilings are told, so that a small problem has them all."""


def programs(operator, arrays):
    inputs, outputs = tensors(operator, arrays)
    sizes, is_hopper = operator.sizes(inputs, outputs), current_device().architecture == 90
    found = tilings(sizes, PROCESSORS) if is_hopper else ()
    tiled = (operator.tiled(inputs, it, sizes, PROCESSORS) for it in found)
    return [operator.program(inputs, outputs), *tiled]


@pytest.mark.parametrize(
    ("operator", "x", "weights", "kinds"),
    [
        (
            QuantisedLinear("relu", residual="after", levels="int8"),
            (5001, 528), (784, 528), ("int8", "float16"),
        ),
        (
            QuantisedConv(
                (1, 2), (1, 1, 1, 1), (1, 1), "relu", residual="before", residual_scale=0.02,
                levels="uint8", zero_point=7, keeps_floats=False,
            ),
            (19, 57, 55, 64), (208, 3, 3, 64), ("uint8", "uint8"),
        ),
        (QuantisedLinear("relu", gated=True), (9001, 32), (784, 32), ("int8",)),
    ],
)  # fmt: skip
def test_every_tiling_is_exact_in_int8(operator, x, weights, kinds):
    arrays = operator.example(np.random.default_rng(0), x, weights, *kinds)
    expected = operator.reference(*arrays)
    with Context(0):
        for program in programs(operator, arrays):
            for got, want in zip(directly(operator, arrays, program), expected, strict=True):
                assert np.array_equal(got, want), program.constants


def test_fp8_is_near_with_a_residual_in_levels():
    operator = QuantisedConv(
        pads=(1, 1, 1, 1), residual="before", residual_scale=0.02, levels=FP8, keeps_floats=False
    )
    arrays = operator.example(np.random.default_rng(0), (3, 19, 21, 16), (80, 3, 3, 16), FP8, FP8)
    with Context(0):
        for program in programs(operator, arrays):
            assert_near_levels(*directly(operator, arrays, program), *operator.reference(*arrays))


def test_long_fp8_sums_of_one_sign_lose_little():
    operator = QuantisedLinear()
    arrays = operator.example(np.random.default_rng(0), (600, 4624), (400, 4624), FP8)
    arrays[:2] = (quantised(np.abs(as_floats(array)), FP8) for array in arrays[:2])
    (want,) = operator.reference(*arrays)
    with Context(0):
        for program in programs(operator, arrays):
            assert relative_error(*directly(operator, arrays, program), want) < 0.015
