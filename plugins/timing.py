"""Time an operator's programs as a model runs them: one launch after another, in a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from trtbuild.gpu.driver import Buffer, Graph, Stream, Timer, check, cu
from trtbuild.plugins.alarms import Alarms
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.kernel import Kernel
from trtbuild.plugins.spec import Operator, Tensor, Tensors, scratch_offsets

_ROUNDS, _HOPELESS = 4, 1.3


def l2_bytes() -> int:
    kind = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
    return int(check(cu.cuDeviceGetAttribute(kind, check(cu.cuCtxGetDevice()))))


def time_programs(
    programs: Sequence[Program],
    operator: Operator,
    inputs: Tensors,
    outputs: Tensors,
    cold: Collection[int] = (),
) -> list[float]:
    """Return each one's microseconds for a call. Each call reads the `cold` inputs from memory."""
    tensors, room = [*inputs, *outputs], l2_bytes()
    calls = 8 if sum(tensor.nbytes for tensor in tensors) < room else 3
    # Each call has its own copy of them, unless they are too large to stay in L2 anyway.
    cold_bytes = sum(inputs[n].nbytes for n in cold)
    copies = calls if 0 < cold_bytes < 2 * room else 1
    owners = [n for n in range(len(tensors)) for _ in range(copies if n in cold else 1)]
    workspace = scratch_offsets(operator.workspace(inputs, outputs))[-1]
    flushed = 2 * room if copies > 1 else 0
    *offsets, end = scratch_offsets([*(tensors[n].nbytes for n in owners), workspace, flushed])
    stream, timer, memory = Stream(blocking=False), Timer(), Buffer(end)
    *places, scratch, spare = (memory.pointer + offset for offset in offsets)
    # Small numbers in any float type: zeros run faster than real data.
    check(cu.cuMemsetD8Async(memory.pointer, 0x25, end, stream.native))
    for n, place in zip(owners, places, strict=True):
        _fill_integers(tensors[n], place, stream)
    turns = [
        itertools.cycle([at for owner, at in zip(owners, places, strict=True) if owner == n])
        for n in range(len(tensors))
    ]

    def enqueue(kernel: Kernel) -> None:
        for _ in range(calls):
            pointers = [*map(next, turns)]
            kernel(pointers[: len(inputs)], pointers[len(inputs) :], scratch, stream.handle)

    kernels = (Kernel(operator, inputs, outputs, program, natively=False) for program in programs)
    alarms = Alarms()  # The data is made up, so a session must not hear of it.
    with alarms.listening():
        graphs = [Graph(stream, functools.partial(enqueue, kernel)) for kernel in kernels]
    times = [math.inf] * len(graphs)
    for graph in graphs:  # A graph's first launch uploads it.
        graph.launch(stream)
    for number in range(_ROUNDS):
        for n, graph in enumerate(graphs):
            if number > 1 and times[n] > _HOPELESS * min(times):
                continue
            # Either keeps the GPU busy while the host launches the graph that is timed.
            if flushed:
                check(cu.cuMemsetD32Async(spare, number, flushed // 4, stream.native))
            else:
                graph.launch(stream)
            whole = timer.microseconds(stream, functools.partial(graph.launch, stream))
            times[n] = min(times[n], whole / calls)
    return times


def _fill_integers(tensor: Tensor, place: int, stream: Stream) -> None:
    """Make indices and masks ones, which are in range and hide nothing."""
    if tensor.dtype.kind == "i" and tensor.dtype.itemsize >= 4:
        ones = np.ones(tensor.shape, tensor.dtype)
        stream.copy(place, ones.ctypes.data, ones.nbytes)
        stream.synchronize()
