from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtbuild
from tests.operators import EXAMPLES, assert_same, nms_case, topk_case
from tests.plugins.native.nodes import FIRSTS, needs_headers
from tests.plugins.native.running import Native, host_microseconds, natively, serialised
from tests.plugins.native.test_plans import detector
from tests.plugins.test_operators import needs_plugins
from trtbuild.gpu.driver import Context, Stream
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.recurrent.cells import Lstm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("how", ["plain", "captured", "ptx"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_matches_its_reference(library, name, how):
    operator, arrays = EXAMPLES[name]
    assert_same(natively(library, operator, arrays, how), operator.reference(*arrays), operator)


@pytest.mark.parametrize("how", ["plain", "captured"])
def test_a_cooperative_launch(library, how):
    arrays = Lstm().example(np.random.default_rng(0), "float16", 5, 3, 1024)
    assert_same(natively(library, Lstm(), arrays, how), Lstm().reference(*arrays))


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("case", [nms_case, topk_case])
def test_selections_are_onnx_runtimes(library, case, seed):
    operator, arrays, expected = case(seed)
    for got, want in zip(natively(library, operator, arrays), expected, strict=False):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", ["Nms-0", "Attention-0", "MultiLevelRoiAlign-0"])
def test_clones_run_on_several_threads(library, name):
    operator, arrays = EXAMPLES[name]
    with Context(0):
        first = NativeKernel(library, serialised(operator, arrays))
        clones = [(Native(library, first, operator, arrays), Stream()) for _ in range(4)]

    def work(pair):
        staged, stream = pair
        with Context(0):
            staged.kernel.load()
        for _ in range(200):  # With no current context, as on a new thread of a server.
            staged.enqueue(stream)
        with Context(0):
            return staged.results(stream)

    with ThreadPoolExecutor(len(clones)) as pool:
        for results in pool.map(work, clones):
            assert_same(results, operator.reference(*arrays), operator)


@pytest.mark.parametrize("name", FIRSTS)
def test_a_launch_costs_the_host_at_most_10_microseconds(library, name):
    operator, arrays = EXAMPLES[name]
    with Context(0):
        staged = Native(library, serialised(operator, arrays), operator, arrays)
        assert host_microseconds(staged, Stream(blocking=False)) <= 10


@needs_headers
@needs_plugins
@pytest.mark.parametrize("embed", [False, True])
def test_a_plan_with_the_library_gives_the_models_answers(library, embed):
    (model, feeds), given = detector(), {"plugin_libraries": [library]}
    trtbuild.build(model, "m.engine", data=feeds, plugins="nms,fpn", embed_plugins=embed, **given)
    assert trtbuild.verify("m.engine", feeds, model=model, corners=False, **given)
