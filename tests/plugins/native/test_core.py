"""The core must launch what the operator's launcher does, at every shape. No GPU is needed."""

import ctypes
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.operators import EXAMPLES, tensors
from tests.plugins.native.nodes import (
    FIRSTS,
    described,
    is_fixed,
    names_only,
    node_of,
    without_code,
)
from trtbuild.errors import InputError, MachineError
from trtbuild.plugins.arguments import packed
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.description import record
from trtbuild.plugins.launch import Launcher, Memset
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.encoding import encode, sealed
from trtbuild.plugins.native.node import Node, describe
from trtbuild.plugins.nms.trim import Trim
from trtbuild.plugins.spec import INT32, Tensor, plan_outputs
from trtbuild.plugins.traced import isqrt
from trtbuild.shapes.ranges import Span

WORKSPACE = 1 << 30


def placed(inputs, outputs):
    every = [replace(x, pointer=n << 36) for n, x in enumerate((*inputs, *outputs), 1)]
    return every[: len(inputs)], every[len(inputs) :]


def expected_steps(operator, program, device, inputs, outputs, code):
    """What the launcher does on plain numbers, as a dry run spells it."""

    def argument(given):
        if given.kind != "tensor map":
            return (bytes(8) if given.kind == "alarm" else bytes(packed(given))).hex()
        at, sizes, strides, tile, steps, corners = given.value
        parts = sizes, [2 * stride for stride in strides], tile, steps, *(corners or ((), ()))
        return [at, *map(list, parts)]

    found = []
    gpu = Launcher(program, device.processors)
    for step in record(operator, gpu, inputs, outputs, WORKSPACE).steps:
        if isinstance(step, Memset):
            found += [[*step]] if step.size else []
        elif 0 not in step.grid:
            start = 2 if step.cooperative else step.pdl and device.architecture >= 90
            sizes = [code, *step.grid, step.threads, step.shared, step.cluster, start]
            if max(sizes) >= 2**31:
                raise InputError("too large")
            found.append([step.kernel.encode().hex(), sizes, *map(argument, step.arguments)])
    return found


def resized(operator, arrays, choose):
    """The example with other sizes in the place of some, so that most still agree."""
    inputs, _ = tensors(operator, arrays)
    values = [array.ravel().tolist() for array in arrays[len(inputs) :]]
    sizes = sorted({n for shape in (*(x.shape for x in inputs), *values) for n in shape})
    other = {
        size: min(choose.choice([0, 1, size + 1, size + 8, 3 * size, 500 * size]), 1 << 20)
        for size in choose.sample(sizes, min(choose.randint(0, 2), len(sizes)))
    }
    slips = choose.random() < 0.15

    def size(n, fixed=False):
        return n if fixed or (slips and choose.random() < 0.3) else other.get(n, n)

    shapes = [
        tuple(
            size(n, is_fixed(operator, index, len(x.shape), axis)) for axis, n in enumerate(x.shape)
        )
        for index, x in enumerate(inputs)
    ]
    inputs = [replace(x, shape=shape) for x, shape in zip(inputs, shapes, strict=True)]
    return inputs, [[*map(size, numbers)] for numbers in values]


def candidates(operator, target, device, inputs, outputs):
    """The programs that the description may choose: the first, or any if only speed decides."""
    variants = operator.variants(inputs, outputs, device)
    held = {(c.program, c.program.settings): c.program for c in target.cases if c.program}.values()
    if operator.tuning_key(inputs, outputs) is not None:  # Its tiles are settled at opt.
        return [p for p in held if p.source == variants[0].source]
    fits = variants if operator.family in ("attention", "recurrent") else variants[:1]
    return [p for p in held if (p, p.settings) in [(v, v.settings) for v in fits]]


LATER = [pytest.param(name, marks=pytest.mark.full) for name in EXAMPLES if name not in FIRSTS]


@pytest.mark.parametrize("name", [*FIRSTS, *LATER])
def test_the_core_launches_what_the_launcher_does(library, name):
    (operator, arrays), choose, compared = EXAMPLES[name], random.Random(0), 0
    kernel = NativeKernel(library, NativeKernel(library, without_code(name)))
    for _ in range(30):
        target = choose.choice(described(name).targets[:2])
        device = Device(target.architecture, choose.choice([1, 40, 132]))
        inputs, values = resized(operator, arrays, choose)
        try:
            outputs = plan_outputs(operator, inputs, values)
        except (InputError, ZeroDivisionError):
            if not operator.shape_input_count:
                outputs = tensors(operator, arrays)[1]
                with pytest.raises(MachineError, match=f"{operator.name()} cannot run on"):
                    kernel.dry_run(device, [*inputs, *outputs], WORKSPACE)
            continue
        if min((n for x in outputs for n in x.shape), default=0) < 0:
            continue
        inputs, outputs = placed(inputs, outputs)
        unknown = [  # As TensorRT gives a dim that the data decides.
            replace(x, shape=(-1, *x.shape[1:])) if n in operator.counted else x
            for n, x in enumerate(outputs)
        ]
        try:
            allowed = [
                expected_steps(operator, p, device, inputs, outputs, [*target.programs, p].index(p))
                for p in candidates(operator, target, device, inputs, outputs)
            ]
        except (InputError, ZeroDivisionError):
            with pytest.raises(MachineError, match=f"{operator.name()} cannot run on"):
                kernel.dry_run(device, inputs + unknown, WORKSPACE)
            continue
        assert kernel.dry_run(device, inputs + unknown, WORKSPACE) in allowed
        needed = record(operator, Launcher(target.programs[0], 1), inputs, outputs, 0).workspace
        assert kernel.workspace(inputs + unknown) == needed
        compared += 1
    assert compared >= 5


@dataclass(frozen=True)
class Own(Trim):
    """A user's operator, whose launcher is any function of a vector."""

    arguments: object = None

    def launch(self, gpu, inputs, outputs, scratch):
        gpu("trim", 1, 32, *self.arguments(inputs[0]), pdl=True)


def own(library, arguments, low=0, high=40, architectures=(80,)):
    rows = ((Span(low, high, high),), ())
    node = Node(Own(arguments), (INT32, INT32), rows, (), rows)
    return NativeKernel(library, encode(describe(node, architectures), names_only))


def vector(rows):
    inputs, outputs = placed(*[[Tensor((rows,), INT32), Tensor((), INT32)]] * 2)
    return inputs + outputs


def agrees(kernel, arguments, rows):
    operator, device = Own(arguments), Device(80, 1)
    sides = vector(rows)[:2], vector(rows)[2:]
    expected = expected_steps(operator, operator.program([], []), device, *sides, 0)
    return kernel.dry_run(device, vector(rows), WORKSPACE) == expected


FORMULAS = st.recursive(
    st.just("n") | st.integers(-9, 9).map(str),
    lambda inner: st.builds(
        str.format,
        st.sampled_from([
            "({} + {})", "({} - {})", "({} * {})", "({} // ({} or 3))", "({} % ({} or 5))", "min({}, {})", "max({}, {})",
            "({} < {})", "({} >= {})", "({} != {})", "({} if {} == {} else n)", "({} and {})", "isqrt(abs({}))",
            "({} & {})", "int({} / 4)", "((n - 9) * {} if {} <= n else 7)",
        ]),
        inner, inner, inner,
    ),
    max_leaves=9,
)  # fmt: skip


@given(FORMULAS)
def test_any_launcher_is_followed_through_all_its_branches(library, formula):
    def arguments(x):
        return [eval(formula, {"n": x.size, "isqrt": isqrt}) + 0]

    try:
        kernel = own(library, arguments, high=20)
    except InputError as error:
        assert "needs the value of" in str(error)
    else:
        assert all(agrees(kernel, arguments, rows) for rows in range(21))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: [0.5 * x.size, ctypes.c_longlong(x.size), 1 << x.size % 5],
        lambda x: [x.size if isinstance(x.size, int) else 1, {3: 7}.get(x.size, 0)],
        lambda x: [x.pointer % 32 == 0, x],
    ],
)
def test_a_size_of_few_values_may_be_used_in_any_way(library, arguments):
    kernel = own(library, arguments)
    assert all(agrees(kernel, arguments, rows) for rows in range(41))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda x: [0.5 * x.size], r"needs the value of input0\[0\], which may be 0 to 999"),
        (lambda x: [ctypes.c_longlong(x.pointer)], "the value of an address"),
        (lambda x: [len(f"{x.size}")], "tells traced sizes from numbers"),
        (lambda x: [bool(x.size // 2**n % 2) for n in range(40)] + [1 / 0], "division by zero"),
    ],
)
def test_what_cannot_be_described_is_refused(library, arguments, words):
    with pytest.raises(InputError, match=f"(?s)TrtbuildOwn cannot be described.*{words}"):
        own(library, arguments, high=999)


def test_a_shape_beyond_the_bounds_runs_rightly_or_not_at_all(library):
    def arguments(x):
        return [x.size * 2**20 if x.size < 5000 else 0]

    kernel = own(library, arguments)
    assert agrees(kernel, arguments, 2047)
    for rows, words in (
        (2048, "too large"),
        (5000, "not built for these shapes"),
        (-1, "not built"),
    ):
        with pytest.raises(MachineError, match=rf"cannot run on \[{rows}\] \[\]: .*{words}"):
            kernel.dry_run(Device(80, 1), vector(rows), WORKSPACE)
    with pytest.raises(MachineError, match="aligned to 16 bytes"):
        kernel.dry_run(Device(80, 1), vector(3), WORKSPACE + 8)


def test_a_fixed_dim_is_checked(library):
    with pytest.raises(MachineError, match=r"input0\[0\] must be 7"):
        own(library, lambda x: [x.size], 7, 7).dry_run(Device(80, 1), vector(8), 0)


@pytest.mark.parametrize(
    ("built", "gpu", "pdl"),
    [((80, 90), 90, 1), ((80, 90), 100, 0), ((90,), 120, 0), ((80,), 90, 0), ((80, 120), 121, 1)],
)
def test_code_that_does_not_wait_for_the_kernel_before_is_not_launched_early(library, built, gpu, pdl):  # fmt: skip
    kernel = own(library, lambda x: [], architectures=built)
    ((_, sizes),) = kernel.dry_run(Device(gpu, 1), vector(3), 0)
    assert sizes[-1] == pdl
    with pytest.raises(MachineError, match="no code for sm75"):
        kernel.dry_run(Device(75, 1), vector(3), 0)


def test_a_kernel_that_the_source_lacks_is_found_when_building():
    with pytest.raises(InputError, match=r"launches trim, not in nms/trim\.cu"):
        encode(describe(node_of(*EXAMPLES["Trim-0"]), [80]), lambda *_: (b"other\0", b"other("))


def test_a_damaged_or_later_description_is_an_error(library):
    whole = without_code("Trim-0")
    NativeKernel(library, whole + b"\0")
    flipped = np.frombuffer(whole, np.uint8) ^ (np.arange(len(whole)) == 200)
    for data, words in (
        (b"", "no header"),
        (whole[:-1], "cut short"),
        (flipped.tobytes(), "checksum"),
        (sealed(whole[32:] + bytes(8)), "left over"),
        (sealed(whole[32:], 2), "has format 2, and this library reads format 1"),
    ):
        with pytest.raises(MachineError, match=words):
            NativeKernel(library, data)
