import numpy as np
import pytest

import trtbuild
from tests.models import noise, relative_error
from tests.plugins.kernels import directly, variants
from trtbuild.files import cache_folder
from trtbuild.plugins.activations import ACTIVATIONS
from trtbuild.plugins.conv.conv import RESIDUALS, Conv

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("channels", [3, 10, 37, 8, 24, 72, 328])
def test_every_variant_is_close_to_float64(channels):
    random = np.random.default_rng(channels)
    for number in range(15):
        strides, dilations, window = (tuple(random.integers(1, 4, 2).tolist()) for _ in range(3))
        if channels == 3 and number > 2:  # Each geometry of the stem is a kernel of its own.
            strides, dilations, window = (2, 2), (1, 1), (3, 3)
        activation, residual = list(ACTIVATIONS)[number % 5], RESIDUALS[number % 3]
        operator = Conv(
            strides, tuple(random.integers(0, 3, 4).tolist()), dilations, activation, 0.1, residual
        )
        filters = int(random.choice([8, 40, 136, 264] if channels % 8 == 0 else [1, 19, 70]))
        x = noise(random.integers(1, 4), *random.integers(7, 40, 2), channels, seed=number)
        weights = noise(filters, *window, channels, seed=1) / np.sqrt(channels * np.prod(window))
        arrays = [x, weights, noise(filters)]
        (shape,) = operator.output_shapes([array.shape for array in arrays], [])
        arrays = [*map(np.float16, arrays + [noise(*shape, seed=2)] * (residual != "none"))]
        expected = operator.exact(*arrays)
        for program in variants(operator, arrays):
            error = relative_error(*directly(operator, arrays, program), expected)
            assert error < 2e-3, (
                operator,
                x.shape,
                weights.shape,
                program.source,
                program.constants,
            )


def test_a_network_at_sizes_that_were_not_collected():
    from benchmarks import networks

    model, feeds = (
        networks.exported("yolov5s", narrow=True),
        [noise(1, 3, 64, 64), noise(3, 3, 160, 128)],
    )
    trtbuild.build(model, "m.trtb", data=feeds, precision="fp16", plugins="conv")
    remembered = {path: path.stat().st_mtime_ns for path in cache_folder("tiles").iterdir()}
    assert trtbuild.verify("m.trtb", [noise(2, 3, 96, 128)], model=model, specialization="none")
    assert remembered
    assert remembered == {path: path.stat().st_mtime_ns for path in remembered}
