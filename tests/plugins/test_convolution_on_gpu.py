import ml_dtypes
import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.fusions.test_layouts import CASES, LARGE, SMALL, WEIGHTS
from tests.models import noise, relative_error
from tests.plugins.kernels import directly, variants
from trtbuild.files import cache_folder
from trtbuild.plugins.activations import ACTIVATIONS
from trtbuild.plugins.conv.conv import RESIDUALS, Conv
from trtbuild.plugins.conv.excite import SqueezeExcite
from trtbuild.plugins.conv.excited import ExcitedConv
from trtbuild.plugins.conv.global_pool import GlobalPool
from trtbuild.plugins.conv.interpolate import COORDINATES, ROUNDINGS, Interpolate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("channels", [3, 10, 37, 8, 24, 72, 328])
def test_every_variant_is_close_to_float64(channels):
    random = np.random.default_rng(channels)
    for number in range(15):
        strides, dilations, window = (tuple(random.integers(1, 4, 2).tolist()) for _ in range(3))
        if channels == 3 and number > 2:  # Each geometry of the stem is a kernel of its own.
            strides, dilations, window = (2, 2), (1, 1), (3, 3)
        activation, residual = list(ACTIVATIONS)[number % 3], RESIDUALS[number // 3 % 3]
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


def assert_every_variant_agrees(operator, arrays, dtype):
    arrays = [array.astype(dtype) for array in arrays]
    (expected,) = operator.reference(*arrays)
    for program in variants(operator, arrays):
        (got,) = directly(operator, arrays, program)
        error = relative_error(got.astype(np.float32), expected.astype(np.float32))
        assert error < 2 * float(ml_dtypes.finfo(dtype).eps), (program.source, program.constants)


GROUPED = [
    ((2, 37, 29), 72, 1, 1, (3, 3), (1, 1), (1, 1)),
    ((3, 30, 45), 200, 1, 1, (5, 5), (2, 2), (1, 1)),
    ((2, 14, 19), 96, 1, 1, (7, 7), (1, 1), (1, 1)),
    ((1, 211, 1), 40, 1, 1, (31, 1), (1, 1), (1, 1)),
    ((1, 19, 23), 8, 1, 1, (2, 4), (3, 2), (2, 3)),
    ((1, 75, 80), 16, 1, 1, (3, 3), (1, 1), (36, 36)),
    ((2, 1, 1), 24, 1, 1, (3, 3), (1, 1), (1, 1)),
    ((2, 11, 13), 58, 1, 1, (3, 3), (2, 1), (1, 1)),
    ((2, 11, 13), 8, 1, 3, (3, 3), (1, 1), (1, 1)),
    ((2, 17, 9), 12, 2, 2, (3, 3), (1, 1), (1, 1)),
    ((2, 17, 9), 32, 4, 4, (3, 3), (2, 2), (1, 1)),
    ((2, 17, 9), 13, 8, 8, (3, 3), (1, 1), (1, 1)),
    ((2, 17, 9), 5, 16, 16, (3, 3), (1, 1), (1, 1)),
    ((2, 17, 9), 5, 24, 24, (3, 3), (2, 2), (1, 1)),
    ((2, 17, 9), 3, 56, 56, (3, 3), (2, 2), (1, 1)),
    ((2, 17, 9), 3, 20, 70, (1, 1), (1, 1), (1, 1)),
    ((2, 17, 9), 2, 80, 136, (1, 1), (1, 1), (1, 1)),
    ((2, 17, 9), 1, 3, 40, (3, 3), (2, 2), (1, 1)),
    ((2, 259, 250), 1, 3, 96, (4, 4), (4, 4), (1, 1)),
    ((2, 97, 89), 1, 104, 40, (1, 1), (1, 1), (1, 1)),
    ((3, 7, 7), 1, 512, 264, (3, 3), (1, 1), (1, 1)),
]
"""The image, the groups, each one's channels and filters, the window, strides and dilations."""


@pytest.mark.parametrize("number", range(len(GROUPED)))
def test_groups_of_any_width_with_any_activation(number):
    image, groups, channels, filters, window, strides, dilations = GROUPED[number]
    pads = (window[0] // 2, window[1] // 2, window[0] // 2 + number % 2, window[1] // 2)
    activation, residual = list(ACTIVATIONS)[number % len(ACTIVATIONS)], RESIDUALS[number % 3]
    operator = Conv(
        *(strides, pads, dilations, activation, 0.1, residual),
        groups=groups,
        constant_weights=number % 4 > 0,
    )
    weights = noise(groups * filters, *window, channels, seed=1) / np.sqrt(
        channels * np.prod(window)
    )
    arrays = [noise(*image, groups * channels), weights, noise(groups * filters, seed=2)]
    (shape,) = operator.output_shapes([array.shape for array in arrays], [])
    arrays += [noise(*shape, seed=3)] * (residual != "none")
    assert_every_variant_agrees(
        operator, arrays, ml_dtypes.bfloat16 if number % 3 == 1 else np.float16
    )


def test_groups_in_fp32():
    operator = Conv((2, 1), (1, 1, 1, 1), activation="silu", groups=3)
    arrays = [noise(2, 9, 11, 15), noise(21, 3, 3, 5, seed=1), noise(21)]
    assert relative_error(*directly(operator, arrays), operator.exact(*arrays)) < 1e-5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("image", "hidden"),
    [((1, 1, 1, 8), 8), ((3, 7, 7, 960), 240), ((1, 111, 95, 32), 8), ((2, 5, 3, 3024), 760)],
)
def test_squeezing_images_of_any_size(image, hidden, dtype):
    x, channels = noise(*image) + noise(image[0], 1, 1, image[3], seed=5), image[3]
    first, second = noise(hidden, channels, seed=1), noise(channels, hidden, seed=2)
    weights = first / channels**0.5, noise(hidden), second / hidden**0.5, noise(channels, seed=3)
    assert_every_variant_agrees(SqueezeExcite("silu"), [x, *weights], dtype)
    assert_every_variant_agrees(GlobalPool(), [x], dtype)
    assert_every_variant_agrees(GlobalPool("max"), [x[..., 1:]], dtype)


@pytest.mark.parametrize(
    ("image", "width", "hidden", "stride"),
    [
        ((3, 7, 7, 960), 1, 240, 1),
        ((2, 210, 195, 40), 1, 72, 1),
        ((2, 1, 1, 8), 1, 8, 1),
        ((2, 29, 13, 120), 24, 16, 2),
    ],
)
def test_a_convolution_pools_for_its_excitation(image, width, hidden, stride):
    channels = image[3]
    operator = ExcitedConv((stride,) * 2, (1,) * 4, groups=channels // width, activation="silu")
    shapes = (channels, 3, 3, width), (channels,), (hidden, channels), (hidden,), (channels, hidden)
    weights = [noise(*s, seed=n) / np.sqrt(np.prod(s[1:])) for n, s in enumerate(shapes)]
    x = noise(*image) + noise(image[0], 1, 1, channels, seed=5)
    assert_every_variant_agrees(operator, [x, *weights, noise(channels)], np.float16)


@pytest.mark.parametrize("body", CASES, ids=range(len(CASES)))
def test_a_region_gives_the_models_answers(body):
    text = f"(float[N,16,H,W] x) => (float[] y) {{ a = Conv<pads=[1,1,1,1]>(x, w, b)  {body} }}"
    model, feeds = models.save(text, **WEIGHTS), [noise(*SMALL), noise(*LARGE)]
    trtbuild.build(model, "m.trtb", data=feeds, precision="fp16", plugins="all", no_check=True)
    assert trtbuild.verify("m.trtb", [*feeds, noise(2, 16, 9, 8)], model=model, tolerance=5e-3)


@pytest.mark.parametrize("number", range(8))
def test_interpolation_finds_the_reference_pixels(number):
    mode = "linear" if number > 3 else "nearest"
    operator = Interpolate(mode, COORDINATES[number % 4], ROUNDINGS[(number + 1) % 4])
    x = np.float16(noise(2, 6, 21, 8))
    for sizes in map(np.array, ([1, 1], [6, 21], [12, 14], [4, 63], [25, 42])):
        assert relative_error(*directly(operator, [x, sizes]), *operator.reference(x, sizes)) < 1e-3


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
