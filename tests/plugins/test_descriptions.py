"""A traced launch must be what the launcher itself does, at every shape that its guards admit."""

import contextlib
import ctypes
import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.operators import EXAMPLES, tensors
from trtbuild.errors import InputError
from trtbuild.plugins.arguments import array, struct
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.description import as_bytes, mapped, numbers_at, record, trace
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.nms.trim import Trim
from trtbuild.plugins.spec import Tensor
from trtbuild.shapes import symbolic


def placed(inputs, outputs, sizes):
    """With addresses, and with other sizes in the place of some."""
    addresses = iter(range(1 << 32, 1 << 40, 1 << 32))
    return [
        [Tensor(tuple(sizes.get(n, n) for n in x.shape), x.dtype, next(addresses)) for x in side]
        for side in (inputs, outputs)
    ]


def agrees(description, operator, program, inputs, outputs):
    """Return whether the guards admit these tensors, and fail if the description then differs."""
    numbers = numbers_at(inputs, outputs, 4096)
    if not description.holds(numbers):
        return False
    direct = record(operator, Launcher(program, 132), inputs, outputs, 4096)
    assert as_bytes(mapped(description, numbers)) == as_bytes(direct)
    return True


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_description_serves_every_shape_that_it_admits(name):
    operator, arrays = EXAMPLES[name]
    given, choose = tensors(operator, arrays), random.Random(0)
    sizes = sorted({n for side in given for x in side for n in x.shape})
    for program in {p.source: p for p in operator.variants(*given, Device(90, 132))}.values():
        description = trace(operator, Launcher(program, 132), *given)
        assert agrees(description, operator, program, *placed(*given, {}))
        admitted = 0
        for _ in range(40):
            size = choose.choice(sizes)
            other = choose.choice([0, 1, size + 1, size + 8, 3 * size, 500 * size])
            with contextlib.suppress(InputError):  # It is too large for a kernel.
                admitted += agrees(description, operator, program, *placed(*given, {size: other}))
        assert admitted
        stored = json.dumps(
            mapped(description, lambda x: x.hex() if isinstance(x, bytes) else symbolic.encode(x))
        )
        assert "workspace" in stored or "output0" in stored


@dataclass(frozen=True)
class Odd(Trim):
    how: str = ""

    def launch(self, gpu, inputs, outputs, scratch):
        (x,) = inputs
        given = {
            "float": lambda: 0.5 * x.size,
            "wide": lambda: ctypes.c_longlong(x.size),
            "remainder": lambda: x.size % 4,
            "address": lambda: ctypes.c_void_p(x.pointer),
            "type test": lambda: x.size if isinstance(x.size, int) else 1,
            "ctypes struct": lambda: ctypes.sizeof(struct(x, 3)),
            "alignment": lambda: x.pointer % 32 == 0,
        }[self.how]()
        gpu("odd", x.size, 32, given, early=True)


@pytest.mark.parametrize(
    ("how", "is_general"), [("float", False), ("wide", False), ("remainder", True)]
)
def test_a_size_that_leaves_the_arithmetic_is_guarded(how, is_general):
    x, program = Tensor((6,), np.dtype("f")), Program("odd.cu")
    description = trace(Odd(how), Launcher(program, 132), [x], [])
    assert description.steps[0].pdl
    assert agrees(description, Odd(how), program, [x], [])
    assert agrees(description, Odd(how), program, [replace(x, shape=(7,))], []) == is_general


@pytest.mark.parametrize("how", ["address", "alignment", "type test", "ctypes struct"])
def test_what_cannot_be_traced_still_runs_on_numbers(how):
    x, program = Tensor((6,), np.dtype("f"), 4096), Program("odd.cu")
    with pytest.raises(TypeError):
        trace(Odd(how), Launcher(program, 132), [x], [])
    assert record(Odd(how), Launcher(program, 132), [x], [], 0).steps[0].grid == (6, 1, 1)


def test_arguments_are_laid_out_as_c_does():
    class Expected(ctypes.Structure):
        _fields_ = (
            ("a", ctypes.c_int),
            ("b", ctypes.c_void_p * 3),
            ("c", ctypes.c_float),
            ("d", ctypes.c_longlong),
        )

    x = Tensor((), np.dtype("f"), 1 << 40)
    given = struct(7, array([x], 3), 0.5, ctypes.c_longlong(-2))
    assert bytes(given) == bytes(Expected(7, (1 << 40, None, None), 0.5, -2))
    with pytest.raises(InputError, match="too large"):
        struct(2**31)
