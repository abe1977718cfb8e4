"""The default check of the engine, and arrays that are shared with other streams."""

import gc

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise, relative_error
from trtbuild.compiler.passes.faults import table

pytestmark = pytest.mark.gpu


def test_the_engine_is_run_and_the_manifest_says_so(cli):
    models.dense()
    models.samples({"x": noise(n, 32)} for n in (1, 9))
    said = cli("build model.onnx --data data --precision fp16 -o m.engine").stdout
    assert "Checked the engine on" in said
    assert "has not been run" not in said


def test_an_engine_that_tensorrt_gets_wrong_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "FAULTS", ())
    pool = "MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>"
    path = models.save(f"(float[1,1,2,2] x) => (float[] y) {{ y = {pool}(x) }}", opset=22)
    try:
        manifest = trtbuild.build(path, "m.engine", data=[noise(1, 1, 2, 2)])
    except trtbuild.CheckError as error:
        assert "its shape is 1x1x2x2, not 1x1x1x1" in str(error)
        assert not (tmp_path / "m.engine").exists()
    else:
        assert manifest.backend.release[:2] != (1, 6)
        assert manifest.checked.gpu_error == 0


class OnStream:
    """A PyTorch tensor that names its stream, as CuPy's and Numba's arrays do."""

    def __init__(self, tensor, stream):
        named = {"version": 3, "stream": stream.cuda_stream}
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | named


def test_an_input_may_be_refilled_at_once_and_a_result_outlives_its_session():
    torch = pytest.importorskip("torch")
    path, x = models.dense(), noise(64, 32)
    trtbuild.build(path, "m.engine", opt_shapes="x:64x32", no_check=True)
    session, theirs = trtbuild.load("m.engine"), torch.cuda.Stream()
    given = torch.from_numpy(x).cuda()
    for _ in range(3):
        session.run_device(given)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(session.stream.handle)):
        torch.cuda._sleep(200_000_000)  # So the session's copy comes late.
    result = session.run_device(OnStream(given, theirs))["y"]
    with torch.cuda.stream(theirs):
        given.zero_()
    del session
    gc.collect()
    torch.cuda.ExternalStream(result.__cuda_array_interface__["stream"]).synchronize()
    answer = np.asarray(torch.as_tensor(result, device="cuda").cpu())
    assert relative_error(answer, trtbuild.load(path).run(x)["y"]) < 2e-3
