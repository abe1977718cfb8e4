import importlib.util
import subprocess
import sys

import pytest

import trtbuild
from tests import models
from tests.conftest import ROOT
from tests.cut_models import CASES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="needs the pycuda extra"),
]


@pytest.mark.parametrize("name", ["efficient nms", "nms in an if"])
def test_the_example(name):
    case = CASES[name]
    trtbuild.build(case.save(), "m.trtb", data=case.feeds)
    command = [sys.executable, ROOT / "examples/pycuda/run.py", "m.trtb", "data/0.npz"]
    models.samples(case.feeds)
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    expected = trtbuild.load("model.onnx").run(case.feeds[0])
    sums = [float(line.split()[-1]) for line in lines]
    assert sums == pytest.approx([array.sum() for array in expected.values()], 1e-4)
