import numpy as np
import pytest

from tests.models import relative_error
from tests.operators import assert_same
from tests.plugins.kernels import Staged, directly, variants
from trtbuild.gpu.driver import Context, Stream
from trtbuild.plugins.recurrent.cells import Gru, Lstm

pytestmark = pytest.mark.gpu
LAYERS = {
    "lstm": Lstm("bidirectional", "xwlhc", batch_first_x=True),
    "gru": Gru("bidirectional", "xwlh", batch_first_y=True),
    "gru, linear first": Gru("reverse", linear_before_reset=True, constant_weights=True),
}


@pytest.mark.parametrize(
    ("name", "dtype", "hidden"),
    [
        ("lstm", "float16", 1),
        ("lstm", "bfloat16", 128),
        ("lstm", "float16", 509),
        ("lstm", "float16", 650),
        ("lstm", "float16", 1100),
        ("lstm", "float32", 131),
        ("gru", "float16", 19),
        ("gru", "float16", 700),
        ("gru", "float32", 67),
        ("gru, linear first", "float16", 111),
        ("gru, linear first", "bfloat16", 384),
        ("gru, linear first", "float16", 2045),
    ],
)
def test_every_variant_matches_the_reference(name, dtype, hidden):
    operator = LAYERS[name]
    arrays = operator.example(np.random.default_rng(hidden), dtype, 6, 9, hidden)
    expected = operator.reference(*arrays)
    for program in variants(operator, arrays):
        assert_same(directly(operator, arrays, program), expected)


@pytest.mark.parametrize("hidden", [128, 200])
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0), (1, 1), (2, 1031)])
def test_few_steps_and_few_or_many_sequences(steps, batch, hidden):
    operator = LAYERS["lstm"]
    arrays = operator.example(np.random.default_rng(0), "bfloat16", steps, batch, hidden)
    for program in variants(operator, arrays):
        assert_same(directly(operator, arrays, program), operator.reference(*arrays))


def test_a_long_memory_does_not_drift():
    """The forget gates are near 0.998, and the input gates near 0.02."""
    x, weights = Lstm().example(np.random.default_rng(0), "float16", 3000, 2, 128)
    x += np.tile(np.float16([-4, 0, 7, 0]), 128)
    results, expected = directly(Lstm(), [x, weights]), Lstm().reference(x, weights)
    assert max(map(relative_error, results, expected)) < 2e-3


@pytest.mark.parametrize("hidden", [111, 139])
def test_a_nan_stays_in_its_sequence(hidden):
    operator = LAYERS["gru, linear first"]
    x, weights = operator.example(np.random.default_rng(0), "float16", 4, 9, hidden)
    x[2, 5, 7] = np.nan
    expected = operator.reference(x, weights)
    for program in variants(operator, [x, weights]):
        assert_same(directly(operator, [x, weights], program), expected)


def test_layers_that_each_fill_the_gpu_run_on_several_streams():
    """Blocks that wait for each other would hang, if two launches each had only some resident."""
    operator = LAYERS["lstm"]
    arrays = operator.example(np.random.default_rng(0), "float16", 20, 3, 1024)
    with Context(0):
        runs = [(Staged(operator, arrays), Stream(blocking=False)) for _ in range(3)]
        for staged, stream in runs * 30:
            staged.enqueue(stream)
        for staged, stream in runs:
            assert_same(staged.results(stream), operator.reference(*arrays))
