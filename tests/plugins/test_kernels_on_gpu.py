import numpy as np
import pytest

from tests.operators import EXAMPLES, assert_same, nms_case, topk_case
from tests.plugins.kernels import directly, through_the_adapter, variants
from trtbuild.plugins.nms.indices import Nms

pytestmark = pytest.mark.gpu
both_ways = pytest.mark.parametrize("run", [directly, through_the_adapter])


@both_ways
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_kernel_matches_its_reference(name, run):
    operator, arrays = EXAMPLES[name]
    assert_same(run(operator, arrays), operator.reference(*arrays), operator)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_variant_matches_too(name):
    operator, arrays = EXAMPLES[name]
    expected = operator.reference(*arrays)
    for program in variants(operator, arrays):
        assert_same(directly(operator, arrays, program), expected, operator)


@both_ways
@pytest.mark.parametrize("seed", range(70))
def test_nms_gives_onnx_runtimes_indices(seed, run):
    operator, arrays, (expected,) = nms_case(seed)
    indices, count = run(operator, arrays)
    np.testing.assert_array_equal(indices, expected)
    assert count == len(expected)


@both_ways
@pytest.mark.parametrize("seed", range(35))
def test_topk_gives_onnx_runtimes_indices(seed, run):
    operator, arrays, expected = topk_case(seed)
    for got, want in zip(run(operator, arrays), expected, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("shape", [(1, 2, 0), (0, 2, 5), (1, 0, 5)])
def test_nms_of_nothing(shape):
    boxes = np.zeros((shape[0], shape[2], 4), np.float32)
    settings = np.array([9]), *np.float32([[0.5], [0]])
    indices, count = directly(Nms(), [boxes, np.ones(shape, np.float32), *settings])
    assert (indices.shape, count) == ((0, 3), 0)
