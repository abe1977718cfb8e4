import json
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.verification.compare import compare


@pytest.fixture
def data():
    models.dense()
    return models.samples({"x": noise(n, 32)} for n in range(1, 12))


def test_run_writes_one_file_a_sample_in_order(cli, data):
    cli("run model.onnx data -o out")
    assert [len(np.load(path)["y"]) for path in sorted(Path("out").iterdir())] == list(range(1, 12))
    cli("run model.onnx data/3.npz -o out")
    assert [path.name for path in Path("out").iterdir()] == ["000000.npz"]


def test_a_failed_run_leaves_the_earlier_results(cli, data):
    cli("run model.onnx data/3.npz -o out")
    before = Path("out/000000.npz").read_bytes()
    np.savez("data/20.npz", x=noise(1, 5))
    cli("run model.onnx data -o out", status=2)
    assert [path.read_bytes() for path in Path("out").iterdir()] == [before]


def test_verify_against_stored_results(cli, data):
    cli("run model.onnx data -o out")
    assert "11 of 11 cases" in cli("verify model.onnx data --expected out").stdout
    assert (
        "11 files for 1 samples"
        in cli("verify model.onnx data/0.npz --expected out", status=2).stderr
    )
    np.savez("out/000004.npz", y=noise(5, 16))
    assert (
        "data/4.npz (x = 5x32): y: relative"
        in cli("verify model.onnx data --expected out", status=1).stderr
    )


def test_verify_against_another_model(cli, data):
    models.dense("other.onnx", seed=9)
    result = cli("verify other.onnx data --model model.onnx --json", status=1)
    assert json.loads(result.stdout)["passed"] is False
    cli("verify other.onnx data --model model.onnx --tolerance 5")
    assert "--model or --expected" in cli("verify other.onnx data", status=2).stderr


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ([1.0, np.nan], [1.0, np.nan], "NaN"),
        ([1.0, np.inf], [1.0, 2.0], "not finite"),
        ([1.0, np.inf], None, "not finite"),
        ([1.0, -np.inf], [1.0, -np.inf], None),
        ([1.0], [1.0, 1.0], "its shape is 1, not 2"),
        ([0.5, 0.0], [0.0, 0.0], "relative error"),
        ([1.0] * 99999 + [1.2], [1.0] * 100000, "one element"),
        ([1, 2], [1, 3], "1 of 2 differ"),
        ([], [], None),
    ],
)
def test_what_counts_as_a_mismatch(actual, expected, words):
    fault = compare(np.array(actual), None if expected is None else np.array(expected), 1e-3).fault
    assert fault is None if words is None else words in fault


def test_later_loads_check_the_samples_as_they_were(cli, data):
    def one_buffer():
        x = np.empty((3, 32), np.float32)
        for seed in range(3):
            x[:] = noise(3, 32, seed=seed)
            yield {"x": x}

    result = trtbuild.verify("model.onnx", one_buffer(), model="model.onnx", loads=2)
    assert (result.passed, len(result.cases)) == (True, 3)
    with pytest.raises(trtbuild.InputError, match="0 times"):
        trtbuild.verify("model.onnx", "data", model="model.onnx", loads=0)


def test_a_fault_that_shows_only_in_a_later_load_fails(data):
    def swap(phase, done, total):
        if "further loads" in phase:
            models.dense("engine.onnx", seed=9)

    models.dense("engine.onnx")
    result = trtbuild.verify("engine.onnx", "data", model="model.onnx", loads=2, progress=swap)
    assert [case.passed for case in result.cases] == [False] * 3 + [True] * 8
    assert not result


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        ((0, 4), (0,), True),
        ((0, 4, 3), (0, 0, 3), True),
        ((0, 4), (0, 5), False),
        ((0,), (0, 4), False),
    ],
)
def test_empty_outputs_may_differ_only_where_onnx_runtime_guesses(actual, expected, passes):
    assert (compare(np.empty(actual), np.empty(expected), 1e-3).fault is None) == passes
