import pytest

import trtbuild
from tests.api.test_dynamic import built, built_network, starting
from tests.dynamic_models import CASES, durations, rows
from tests.dynamic_networks import NETWORKS
from tests.models import noise
from trtbuild.verification.compare import compare

pytestmark = pytest.mark.gpu


def assert_near(results, expected):
    assert results.keys() == expected.keys()
    for name, want in expected.items():
        assert not compare(results[name], want, 5e-3).fault


@pytest.mark.parametrize("name", CASES)
def test_the_models_answers(name):
    built(name)
    reference = trtbuild.load("model.onnx")
    with trtbuild.load("m.trtb") as session:
        for feed in (CASES[name].feeds + CASES[name].later) * 3:
            assert_near(session.run(feed), reference.run(feed))
            resident = session.run_device(feed)
            with session.context:
                fetched = {key: array.download(session.stream) for key, array in resident.items()}
            assert_near(fetched, reference.run(feed))


@pytest.mark.parametrize(
    ("name", "feed"),
    [("frames", durations(40, 30)), ("decoding", rows(5) | {"limit": 30.0})],
)
def test_a_size_past_its_range_is_refused_or_grows_the_engine(name, feed):
    built(starting(name))
    with trtbuild.load("m.trtb") as session:
        with pytest.raises(trtbuild.OutOfRangeError, match="above the max"):
            session.run(feed)
        first = CASES[starting(name)].feeds[0]
        assert_near(session.run(first), trtbuild.load("model.onnx").run(first))
    with pytest.raises(trtbuild.OutOfRangeError, match="will not grow"):
        trtbuild.load("m.trtb", rebuild=True, max_growth=1.5).run(feed)
    with trtbuild.load("m.trtb", rebuild=True) as session:
        assert_near(session.run(feed), trtbuild.load("model.onnx").run(feed))
    with trtbuild.load("m.trtb") as session:
        session.run(feed)


def test_sequences_keep_their_own_state_on_the_device_while_the_engine_grows():
    built(starting("a mask as long"))
    with trtbuild.load("m.trtb", rebuild=True) as session:
        fed = {"present": "past"}
        pairs = [(session.feedback(fed), trtbuild.load("model.onnx").feedback(fed)) for _ in "ab"]
        for step in range(36):
            for number, (ours, theirs) in enumerate(pairs):
                feed = {"x": noise(1, 8, seed=step + 99 * number), "mask": noise(step + 1, 1)}
                feed |= {} if step else {"past": noise(0, 8)}
                assert_near(ours.run(feed), theirs.run(feed))
        assert session.rebuilds == 1
        assert hasattr(pairs[0][0]._state["past"], "__cuda_array_interface__")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_exported_networks(name, precision):
    unseen = built_network(name, precision)
    result = trtbuild.verify("m.trtb", unseen, model="model.onnx")
    assert result, result.faults()
