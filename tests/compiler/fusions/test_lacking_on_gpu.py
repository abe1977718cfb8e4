import numpy as np
import pytest

import trtbuild
from tests.compiler.fusions.test_lacking import BAD_INDICES, assert_answers, build
from tests.lacking_models import MAKERS, case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", MAKERS)
def test_a_bundle_gives_onnx_runtimes_answers(kind, seed):
    build(made := case(kind, seed))
    with trtbuild.load("m.trtb") as session:
        for _ in range(2):  # The second is captured.
            assert_answers(made, session.run, 2e-3 if kind == "deform" else 1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("kind", ["scatter", "col2im", "max_unpool", "deform", "antialias"])
def test_in_half_precision(kind, precision, tolerance):
    build(made := case(kind, 0), precision=precision)
    with trtbuild.load("m.trtb") as session:
        assert_answers(made, session.run, tolerance)


@pytest.mark.parametrize(("kind", "seed", "index"), BAD_INDICES)
def test_an_index_out_of_range_fails_that_call_alone(kind, seed, index):
    build(made := case(kind, seed))
    bad = made.feeds[0] | {"at": np.full_like(made.feeds[0]["at"], index)}
    with trtbuild.load("m.trtb") as session:
        for _ in range(3):
            with pytest.raises(trtbuild.InputError, match="is out of range"):
                session.run(bad)
            assert_answers(made, session.run)
        session.run_device(bad)
        with pytest.raises(trtbuild.InputError, match="is out of range"):
            session.synchronize()
