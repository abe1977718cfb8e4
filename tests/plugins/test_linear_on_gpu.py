"""Every kind of tiling, at sizes that leave partial tiles and give a block several of them."""

import ml_dtypes
import numpy as np
import pytest

from tests.operators import assert_same, tensors
from tests.plugins.kernels import directly, variants
from trtbuild.plugins.linear.linear import Linear
from trtbuild.plugins.linear.tiling import Sizes, Tiling

pytestmark = pytest.mark.gpu
TILINGS = [
    Tiling(groups=1, blocks=1, teams=1, columns=64, split_k=1, pair=1, crowd=2),
    Tiling(groups=2, blocks=1, teams=1, columns=256, split_k=1, pair=2, crowd=1),
    Tiling(groups=2, blocks=2, teams=1, columns=128, split_k=1, pair=1, crowd=1),
    Tiling(groups=2, blocks=1, teams=2, columns=128, split_k=1, pair=1, crowd=1),
    Tiling(groups=2, blocks=2, teams=2, columns=64, split_k=1, pair=2, crowd=1),
    Tiling(groups=2, blocks=1, teams=1, columns=192, split_k=3, pair=1, crowd=1),
    Tiling(groups=3, blocks=1, teams=1, columns=64, split_k=2, pair=1, crowd=1),
    Tiling(groups=1, blocks=1, teams=1, columns=64, split_k=4, pair=1, crowd=1),
]
PROBLEMS = {
    "tall": (Linear(776, "relu"), (3, 2001, 264), (2001, 776), np.float16),
    "gated": (Linear(1001, "gelu", gated=True), (7, 520), (), ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("it", [None, *TILINGS], ids=lambda it: "-".join(map(str, it or ["mma"])))
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_tiling_matches_the_reference(name, it):
    operator, *shapes = PROBLEMS[name]
    arrays = operator.example(np.random.default_rng(0), *shapes)
    *on_hopper, program = variants(operator, arrays)
    if it and not on_hopper:
        pytest.skip("needs Hopper")
    if it:
        sizes = Sizes(arrays[0].size // arrays[0].shape[-1], *arrays[1].shape)
        program = operator.tiled(tensors(operator, arrays)[0], it, sizes, 132)
    assert_same(directly(operator, arrays, program), operator.reference(*arrays))
