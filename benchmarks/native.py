"""What the native plugin library costs the host, in µs, for each operator's first example.

python -m benchmarks.native

`evaluate` is the library's own work for a call, through ctypes, and needs no GPU. With a GPU,
`launch` is the whole for each launch, the driver's included, once the answer has been checked.
The last columns are a session's call from Python, without the library and with it: `again` on the
same addresses, and `anew`, from making the kernel ready for a shape to its first call.
"""

import ctypes
import functools
import os
import timeit
from dataclasses import replace

import pytest

from tests.operators import EXAMPLES, assert_same, tensors
from tests.plugins.native.nodes import FIRSTS, temporary_library, without_code
from trtbuild.gpu.devices import find_gpu
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.native.core import NativeKernel

H100 = Device(90, 132)


def evaluating(name: str) -> tuple[int, float]:
    kernel = NativeKernel(temporary_library(), without_code(name))
    given = [replace(x, pointer=4096) for side in tensors(*EXAMPLES[name]) for x in side]
    gpu = ctypes.c_int(H100.architecture), ctypes.c_int(H100.processors)
    arguments = kernel._handle, *gpu, *kernel._call(given, 4096), None
    call = functools.partial(kernel._core.trtbuild_dry_run, *arguments)
    seconds = min(timeit.repeat(call, number=1000, repeat=20)) / 1000
    return len(kernel.dry_run(H100, given, 4096)), 1e6 * seconds


def launching(name: str) -> float:
    from tests.plugins.native.running import Native, host_microseconds, serialised
    from trtbuild.gpu.driver import Context, Stream

    operator, arrays = EXAMPLES[name]
    with Context(0):
        staged = Native(temporary_library(), serialised(operator, arrays), operator, arrays)
        staged.enqueue(stream := Stream(blocking=False))
        assert_same(staged.results(stream), operator.reference(*arrays), operator)
        return host_microseconds(staged, stream)


def in_a_session(name: str, natively: bool) -> tuple[float, float]:
    from tests.plugins.kernels import Staged
    from trtbuild.gpu.driver import Context, Stream
    from trtbuild.plugins.kernel import Kernel

    operator, arrays = EXAMPLES[name]
    os.environ["TRTBUILD_LIBRARY"] = str(temporary_library()) * natively
    with Context(0):
        staged, stream = Staged(operator, arrays), Stream(blocking=False)
        staged.enqueue(stream)
        assert_same(staged.results(stream), operator.reference(*arrays), operator)
        given = operator, staged.inputs, staged.outputs, staged.kernel._program

        def anew() -> None:
            staged.kernel = Kernel(*given)
            staged.enqueue(stream)

        def microseconds(call) -> float:
            return 1e6 * min(timeit.repeat(call, stream.synchronize, number=10, repeat=15)) / 10

        return microseconds(functools.partial(staged.enqueue, stream)), microseconds(anew)


def main() -> None:
    print(
        gpu := find_gpu() or "",
        f"\n{'':26}steps  evaluate  launch   Python: again, anew   native: again, anew",
    )
    for name in FIRSTS:
        steps, own = evaluating(name)
        print(f"{name:26}{steps:5}{own:10.2f}", end="" if gpu else "\n")
        try:
            if gpu:
                times = (in_a_session(name, natively) for natively in (False, True))
                print(f"{launching(name):8.2f}", *(f"{a:15.1f}{b:6.0f}" for a, b in times))
        except pytest.skip.Exception as why:
            print(" ", why)


if __name__ == "__main__":
    main()
