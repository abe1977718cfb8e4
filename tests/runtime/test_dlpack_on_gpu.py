import gc
import os

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SHAPE, BUSY = (64, 4096), 20_000_000


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubling")
    text = "(float[N,4096] x) => (float[N,4096] y) { y = Add(x, x) }"
    model, data = models.save(text, folder / "m.onnx"), [noise(0, 4096), noise(*SHAPE)]
    trtbuild.build(model, folder / "m.trtb", data=data, no_check=True)
    with trtbuild.load(folder / "m.trtb") as loaded:
        loaded.run(data[1])
        yield loaded


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("given", [lambda x: x, OnlyDlpack])
@pytest.mark.parametrize("is_default", [True, False])
def test_pytorch_in_the_order_of_its_stream(session, copy, given, is_default):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        x, sums = torch.zeros(SHAPE, device="cuda"), []
        for number in range(1, 6):
            torch.cuda._sleep(BUSY)
            x.fill_(number)
            session.stream.pause(5000)
            result = session.run_device(given(x), copy=copy)["y"]
            x.fill_(-1)
            y = torch.from_dlpack(result)
            assert y.data_ptr() == result.pointer
            sums.append(y.mean())
        assert [float(each) for each in sums] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("copy", [True, False])
def test_cupy_in_the_order_of_its_stream(session, copy):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, kept = cupy.zeros(SHAPE, "f"), []
        for number in range(1, 6):
            x.set(np.full(SHAPE, number, "f"))
            session.stream.pause(5000)
            result = session.run_device(x, copy=copy)["y"]
            x.fill(0)
            y = cupy.from_dlpack(result)
            assert y.data.ptr == result.pointer
            kept.append(y.copy())
        assert [each.get().mean() for each in kept] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("copy", [True, False])
def test_jax(session, copy):
    jnp = pytest.importorskip("jax.numpy")
    for seed in range(4):
        x = noise(*SHAPE, seed=seed)
        session.stream.pause(5000)
        result = session.run_device(jnp.asarray(x) + 1, copy=copy)["y"]
        y = jnp.from_dlpack(result)
        np.testing.assert_array_equal(y, (x + 1) * 2)
        assert y.unsafe_buffer_pointer() == result.pointer


def test_inputs_that_are_read_where_they_lie(session):
    torch = pytest.importorskip("torch")
    inputs = [torch.full(SHAPE, float(n), device="cuda") for n in range(3)]
    for n in (0, 1, 2) * 4:
        y = session.run_device(inputs[n], copy=False)["y"]
        assert torch.from_dlpack(y).mean() == 2 * n
        assert session._memory.buffer("x").pointer == inputs[n].data_ptr()
        assert session.run(np.ones(SHAPE, "f"))["y"].mean() == 2
    askew = torch.zeros(4097, device="cuda")[1:].view(1, 4096)
    for x in (askew, y, torch.from_dlpack(y)):
        with pytest.raises(trtbuild.InputError, match="where it lies"):
            session.run_device(x, copy=False)
    assert session.run_device(inputs[0][:0], copy=False)["y"].shape == (0, 4096)


def test_results_are_copied_when_asked_and_outlive_their_session(session):
    torch = pytest.importorskip("torch")
    y = session.run_device(torch.ones(SHAPE, device="cuda", requires_grad=True))["y"]
    own, on_host = torch.from_dlpack(y.__dlpack__(copy=True)), np.from_dlpack(y, device="cpu")
    assert torch.from_dlpack(session.run_device(np.zeros((0, 4096), "f"))["y"]).numel() == 0
    session.run(np.zeros(SHAPE, "f"))
    del y
    gc.collect()
    assert own.mean() == on_host.mean() == 2
    with pytest.raises(trtbuild.InputError, match="cannot be read"):
        session.run(torch.zeros(SHAPE, device="cuda", dtype=torch.complex64))


def test_bfloat16_and_bool():
    torch = pytest.importorskip("torch")
    text = "(bfloat16[4] x, bool[4] m) => (bfloat16[4] y, bool[4] n) { z = Neg(x)  y = Where(m, x, z)  n = Not(m) }"
    trtbuild.build(models.save(text), "m.engine", no_check=True)
    x, m = torch.arange(4, device="cuda").bfloat16(), torch.arange(4, device="cuda") > 1
    y, n = map(torch.from_dlpack, trtbuild.load("m.engine").run_device({"x": x, "m": m}).values())
    gc.collect()
    assert (y.dtype, y.tolist(), n.tolist()) == (x.dtype, [0, -1, 2, 3], [True, True, False, False])
