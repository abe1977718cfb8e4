import json

import numpy as np
import pytest

import trtbuild
from tests.operators import EXAMPLES
from tests.plugins.kernels import Staged
from trtbuild.gpu.driver import Context, Stream
from trtbuild.plugins import catalogue
from trtbuild.plugins.alarms import Alarms
from trtbuild.plugins.elementwise.chain import Chain


def edited(path, value, example="Chain-0"):
    part = code = json.loads(EXAMPLES[example][0].code)
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    return json.dumps(code)


STEPS = 2, 0, 1


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((*STEPS, 7, 0), "Tanh<float>(v6); asm"),
        ((*STEPS, 7, 1), "double"),
        ((*STEPS, 7, 2), [7]),
        ((*STEPS, 7, 2), [4]),
        ((*STEPS, 7, 0), "ReduceSum"),
        ((*STEPS, 6, 3), 1),
        ((*STEPS, 2, 3), "111"),
        ((*STEPS, 2, 3), 2**40),
        ((*STEPS, 0, 3), 2),
        ((2, 0, 2), [[0, 5]]),
        ((2, 0, 2), []),
        ((2, 0, 0, 1), [[1, 3]]),
        ((2, 0, 3), [111]),
        ((0, 0, 1, 0), [[]]),
    ],
)
def test_code_that_is_not_sound_is_refused(path, value):
    with pytest.raises(trtbuild.InputError, match="its code"):
        catalogue.create("TrtbuildChain", {"code": edited(path, value)})


def test_a_part_must_fill_its_outputs():
    with pytest.raises(trtbuild.InputError, match="fill their outputs"):
        Chain(edited((2, 0, 0, 0), [[112]])).output_shapes([(77, 111)], [[77]])


@pytest.mark.gpu
def test_an_index_out_of_range_raises_the_alarm():
    operator, (ids, *others) = EXAMPLES["Chain-1"]
    with Context(0):
        alarms, stream = Alarms(), Stream()
        staged = Staged(operator, [np.full_like(ids, 1 << 20), *others])
        with alarms.listening():
            staged.enqueue(stream)
        stream.synchronize()
        with pytest.raises(trtbuild.InputError, match="out of range"):
            alarms.check()
