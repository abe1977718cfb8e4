"""Contexts, streams, memory and graphs, each freed when the last user lets go of it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from trtbuild.errors import MachineError
from trtbuild.shapes.feeds import Array

__all__ = [
    "Buffer",
    "Context",
    "Event",
    "Graph",
    "Loan",
    "PinnedBuffer",
    "Stream",
    "Timer",
    "check",
    "cu",
]


def check(result: tuple[Any, ...]) -> Any:
    """Return the value that a driver call returned, if it succeeded."""
    if result[0]:
        name = result[0].name
        hint = "run `trtbuild doctor`"
        if name == "CUDA_ERROR_OUT_OF_MEMORY":
            hint = "free some GPU memory, or build with smaller max shapes"
        raise MachineError(f"CUDA failed with {name}", hint=hint)
    return result[-1]


class Context:
    """A GPU's primary context, or with no `index`, the one that is current, if any is."""

    def __init__(self, index: int | None = None) -> None:
        check(cu.cuInit(0))
        self.handle = check(cu.cuCtxGetCurrent())
        if index is not None or not int(self.handle):
            # It is never released: TensorRT keeps state in it for the life of the process.
            self.handle = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index or 0))))
        with self:
            self.index = int(check(cu.cuCtxGetDevice()))

    @classmethod
    def holding(cls, pointer: int) -> Context:
        """Return the context in which some memory was allocated."""
        context, kinds = cls.__new__(cls), cu.CUpointer_attribute
        context.handle = check(
            cu.cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_CONTEXT, pointer)
        )
        context.index = gpu_holding(pointer)
        return context

    def __enter__(self) -> Context:
        check(cu.cuCtxPushCurrent(self.handle))
        return self

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()


def gpu_holding(pointer: int) -> int:
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(ordinal, pointer)))


def _own(owner: object, free: Callable[[Any], object], handle: Any) -> None:
    context = check(cu.cuCtxGetCurrent())

    def release() -> None:
        if not cu.cuCtxPushCurrent(context)[0]:  # A borrowed context may be gone already.
            free(handle)
            cu.cuCtxPopCurrent()

    weakref.finalize(owner, release).atexit = False


class Buffer:
    def __init__(self, size: int) -> None:
        self.size = max(size, 256)  # TensorRT wants an address even for an empty tensor.
        self.pointer = int(check(cu.cuMemAlloc(self.size)))
        _own(self, cu.cuMemFree, self.pointer)


class Loan(Buffer):
    """Memory that another library owns."""

    def __init__(self, pointer: int, size: int, owner: object) -> None:
        self.pointer, self.size, self.owner = pointer, size, owner


class PinnedBuffer:
    def __init__(self, size: int) -> None:
        self.size = max(size, 256)
        self.pointer = int(check(cu.cuMemHostAlloc(self.size, 0)))
        _own(self, cu.cuMemFreeHost, self.pointer)
        self._bytes = (ctypes.c_byte * self.size).from_address(self.pointer)

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an array over it, which is valid only while this buffer lives."""
        return np.ndarray(shape, dtype, memoryview(self._bytes))


class Stream:
    def __init__(self, borrowed: int | None = None, *, blocking: bool = True) -> None:
        """Make a stream. A blocking one is ordered with the default, which PyTorch uses."""
        self._in_step = (0, 1) if borrowed is None and blocking else ()  # The default's handles.
        if borrowed is None:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING if not blocking else 0
            self.handle = int(check(cu.cuStreamCreate(int(flags))))
            _own(self, cu.cuStreamDestroy, self.handle)
        else:
            self.handle = borrowed
        self.native = cu.CUstream(self.handle)
        self._event = check(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        _own(self, cu.cuEventDestroy, self._event)

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy between device or pinned addresses, in either direction."""
        if size:
            check(cu.cuMemcpyAsync(target, source, size, self.native))

    def wait_for(self, other: int) -> None:
        """Order later work on this stream after what `other` holds now."""
        if other != self.handle and other not in self._in_step:
            check(cu.cuEventRecord(self._event, other))
            check(cu.cuStreamWaitEvent(self.native, self._event, 0))

    def hold_back(self, other: int) -> None:
        """Order later work on `other` after what this stream holds now."""
        if other != self.handle and other not in self._in_step:
            check(cu.cuEventRecord(self._event, self.native))
            check(cu.cuStreamWaitEvent(other, self._event, 0))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.native))

    def pause(self, microseconds: int) -> None:
        """Delay later work, so that the host can queue all of it before any begins."""
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc  # The bindings' would hold the GIL.
        stream, delay = ctypes.c_void_p(self.handle), ctypes.c_void_p(microseconds)
        check((cu.CUresult(launch(stream, ctypes.CDLL(None).usleep, delay)),))


class Event:
    def __init__(self) -> None:
        self._native = check(cu.cuEventCreate(0))
        _own(self, cu.cuEventDestroy, self._native)

    def record(self, stream: Stream) -> Event:
        check(cu.cuEventRecord(self._native, stream.native))
        return self

    def hold(self, stream: Stream) -> None:
        """Order later work on `stream` after it."""
        check(cu.cuStreamWaitEvent(stream.native, self._native, 0))

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize(self._native))

    def since(self, earlier: Event) -> float:
        """Return the milliseconds on the GPU's own clock. Both must have happened."""
        return float(check(cu.cuEventElapsedTime(earlier._native, self._native)))


class Graph:
    def __init__(self, stream: Stream, enqueue: Callable[[], object]) -> None:
        """Capture, without running it, the work that `enqueue` puts on a non-blocking stream."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuStreamBeginCapture(stream.native, mode))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(stream.native)
        graph = check(ended)
        try:
            self._executable = check(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        _own(self, cu.cuGraphExecDestroy, self._executable)

    def launch(self, stream: Stream) -> None:
        check(cu.cuGraphLaunch(self._executable, stream.native))


class Timer:
    """A timer on the GPU's own clock."""

    def __init__(self) -> None:
        self._start, self._stop = Event(), Event()

    def microseconds(self, stream: Stream, enqueue: Callable[[], object]) -> float:
        self._start.record(stream)
        enqueue()
        self._stop.record(stream).synchronize()
        return self._stop.since(self._start) * 1000
