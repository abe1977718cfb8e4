import numpy as np
import pytest

from tests.models import noise, relative_error
from tests.operators import assert_same
from tests.plugins.kernels import directly, variants
from trtbuild.plugins.attention.attention import Attention

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def on_gpu(array):
    return torch.from_numpy(np.float32(array)).cuda().to(getattr(torch, array.dtype.name))


def error_of_flash(q, k, v, causal):
    def attend(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        narrow = attend(q, k, v)
    return relative_error(narrow.double().cpu(), attend(q.double(), k.double(), v.double()).cpu())


@pytest.mark.parametrize("mask", ["none", "causal", "padding", "bias"])
@pytest.mark.parametrize(
    ("dtype", "size", "queries", "keys"),
    [
        ("float16", 32, 131, 131),
        ("float16", 64, 1031, 1031),
        ("bfloat16", 64, 3, 517),
        ("float16", 80, 197, 77),
        ("bfloat16", 96, 389, 389),
        ("float16", 128, 259, 771),
        ("float16", 40, 65, 65),
        ("float16", 160, 77, 201),
        ("bfloat16", 256, 131, 131),
        ("float16", 128, 1, 2999),
        ("float16", 256, 7, 777),
    ],
)
def test_as_close_to_float64_as_flash_attention(dtype, size, queries, keys, mask):
    """FlashAttention takes no mask, so there its error on the same inputs without one counts."""
    keys = queries if mask == "causal" else keys
    lengths = queries, keys, keys
    arrays = [noise(2, 3, n, size, seed=seed).astype(dtype) for seed, n in enumerate(lengths)]
    bias = {
        "padding": np.where(np.arange(keys) < [[[[keys]]], [[[keys // 3]]]], 0, -np.inf),
        "bias": noise(1, 3, queries, keys),
        "causal": np.where(np.tri(queries, keys), 0, -np.inf),
        "none": np.zeros(1),
    }[mask]
    q, k, v = map(on_gpu, arrays)
    scores = q.double() @ k.double().mT * size**-0.5 + torch.from_numpy(bias).cuda()
    expected = (scores.softmax(-1) @ v.double()).transpose(1, 2).flatten(2).cpu()
    is_added = mask in ("padding", "bias")
    operator = Attention(
        size**-0.5, "bhsd,bhsd,bhsd", "add" if is_added else "none", mask == "causal"
    )
    arrays += [np.float32(bias)] * is_added
    programs = variants(operator, arrays)
    for program in (programs[0], programs[-2]):  # The fastest, and the one for sm_80.
        error = relative_error(*directly(operator, arrays, program), expected)
        assert error <= 1.5 * error_of_flash(q, k, v, mask == "causal")


def hiding(kept, level=-np.inf):
    """Padding of two rows, for a band."""
    inside = np.where(kept, 0, level).astype("f")[:, None, None]
    return np.concatenate([inside, np.full_like(inside, level)], 2)


@pytest.mark.parametrize("window", [-1, 90])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(29, 301, 301), (5, 2, 1201), (5, 1, 9001)])
def test_every_variant_on_more_blocks_than_processors(batch, queries, keys, window):
    """Whole, padded on the right and on the left, with holes, and with no key at all."""
    at = np.arange(keys)
    kept = np.stack([at >= 0, at < 77, at >= 171, at % 50 > 3, at < 0] * 6)[:batch]
    shapes = (batch, queries, 4, 72), (batch, keys, 2, 72), (batch, keys, 2, 72)
    arrays = [np.float16(noise(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    arrays.append(hiding(kept, np.finfo("f").min))
    operator = Attention(0.1, causal=True, left_window=window, bottom_right=True, padded=True)
    expected = operator.reference(*arrays)
    for program in variants(operator, arrays):
        assert_same(directly(operator, arrays, program), expected)


def test_levels_are_at_most_one_from_the_references():
    arrays = [np.float16(noise(2, 131, 3, 3, 40)), noise(120, seed=1, scale=200)]
    operator = Attention(0.2, "bs3hd", levels="int8")
    (expected,) = operator.reference(*arrays)
    for program in variants(operator, arrays):
        errors = abs(np.int32(*directly(operator, arrays, program)) - expected)
        assert (errors.max(), errors.mean() < 0.03) in ((0, True), (1, True))


@pytest.mark.parametrize(("dtype", "keys"), [("float16", 200), ("bfloat16", 136), ("float16", 134)])
def test_a_16_bit_bias_with_a_masks_constant_in_some_tiles(dtype, keys):
    bias = noise(2, 3, keys, keys, seed=1, scale=2)
    bias[1, :, :, :70] = -6e4 if dtype == "float16" else -3e38
    arrays = [noise(2, keys, 3, 3, 32).astype(dtype), bias.astype(dtype)]
    operator = Attention(0.2, "bs3hd", "bias", causal=True)
    expected = operator.reference(*arrays)
    for program in variants(operator, arrays):
        assert_same(directly(operator, arrays, program), expected)
