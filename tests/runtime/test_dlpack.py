import gc
import weakref

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.project.test_swap import Foreign
from trtbuild.gpu import dlpack


def test_numpys_capsules_are_read():
    x = np.zeros((4, 6), np.int16)[1:, ::2]
    for version in (None, (1, 0)):
        assert dlpack.read(x.__dlpack__(max_version=version)) == (
            x.ctypes.data,
            x.shape,
            x.dtype,
            x.strides,
        )
    with pytest.raises(BufferError, match="type code 5"):
        dlpack.read(np.zeros(2, complex).__dlpack__())


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "int64", "float8_e4m3fn"])
def test_a_capsule_holds_its_memory_and_no_longer(dtype):
    size, owner = np.dtype(dtype).itemsize, np.zeros(1)
    layout = dlpack.Layout(4096, (2, 3), np.dtype(dtype), (3 * size, size))
    capsule, held = dlpack.capsule(layout, 1, owner, (1, 0)), weakref.ref(owner)
    del owner
    assert dlpack.read(capsule) == layout and held() is not None
    del capsule
    gc.collect(0)
    assert held() is None


def test_a_session_takes_a_tensor_that_speaks_only_dlpack():
    x = models.noise(2, 3)
    np.testing.assert_equal(trtbuild.load(models.relu()).run(Foreign(x))["y"], np.maximum(x, 0))
