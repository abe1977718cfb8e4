"""When each kernel and copy ran on the GPU, inside CUDA graphs too, from CUPTI's activity API."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from trtbuild.errors import MachineError

_COPY, _MEMSET, _KERNEL = 1, 2, 10
_DIRECTIONS = {1: "host to device", 2: "device to host", 8: "device to device"}
_BUFFER = 1 << 20
_FORCED = 1
_SIZE, _ADDRESS = ctypes.c_size_t, ctypes.c_void_p
_Request = ctypes.CFUNCTYPE(None, ctypes.POINTER(_ADDRESS), *[ctypes.POINTER(_SIZE)] * 2)
_Complete = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_uint32, _ADDRESS, _SIZE, _SIZE)
# The fields that are read have the same places in each version of these records since CUDA 9.
_KERNEL_RECORD, _TRANSFER_RECORD = struct.Struct("<16x2Q20x3i40xQ"), struct.Struct("<4xB3x3Q")
_in_use = threading.Lock()


class Activity(NamedTuple):
    start: int
    """In nanoseconds."""
    end: int
    kind: Literal["kernel", "copy", "memset"]
    name: str
    size: tuple[int, ...]
    """A kernel's grid, a copy's bytes, or a memset's bytes and value."""


def _activity(record: int) -> Activity | None:
    kind = ctypes.c_uint32.from_address(record).value
    if kind == _KERNEL:
        start, end, *grid, name = _KERNEL_RECORD.unpack(
            ctypes.string_at(record, _KERNEL_RECORD.size)
        )
        text = ctypes.string_at(name).decode(errors="replace") if name else "unnamed"
        return Activity(start, end, "kernel", text, tuple(grid))
    if kind not in (_COPY, _MEMSET):
        return None
    detail, size, start, end = _TRANSFER_RECORD.unpack(
        ctypes.string_at(record, _TRANSFER_RECORD.size)
    )
    if kind == _MEMSET:
        return Activity(start, end, "memset", "memset", (size, detail))
    return Activity(start, end, "copy", _DIRECTIONS.get(detail, "copy"), (size,))


class _Cupti:
    """The library and its callbacks, which it may call until the process ends."""

    def __init__(self) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
        except (OSError, RuntimeError) as error:
            raise MachineError(
                "profiling needs CUPTI, which cannot be loaded",
                str(error).partition("\n")[0],
                hint="pip install 'cuda-toolkit[cupti]'",
            ) from error
        self._buffers: dict[int, Any] = {}
        self._seen: list[Activity] = []
        self.callbacks = _Request(self._lend), _Complete(self._read)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cupti{name}")(*arguments):
            self._library.cuptiGetResultString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise MachineError(
                f"profiling failed with {(text.value or b'an error of CUPTI').decode()}",
                hint="run it outside any other profiler, with a CUPTI no newer than the driver",
            )

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * (_BUFFER // 8))()
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER, 0
        self._buffers[ctypes.addressof(buffer)] = buffer

    def _read(self, context: int, stream: int, address: int, size: int, filled: int) -> None:
        buffer, record = self._buffers.pop(address), _ADDRESS()
        following = self._library.cuptiActivityGetNextRecord
        while filled and not following(buffer, _SIZE(filled), ctypes.byref(record)):
            if found := _activity(record.value or 0):
                self._seen.append(found)

    def take(self) -> list[Activity]:
        self.call("ActivityFlushAll", _FORCED)
        seen, self._seen = self._seen, []
        return sorted(seen)


_cupti = functools.cache(_Cupti)


@contextmanager
def activities() -> Iterator[Callable[[], list[Activity]]]:
    """Watch the process, and yield a function that returns what has run since it was last called.

    The GPU must be idle at each such call.
    """
    with _in_use, ExitStack() as stack:
        cupti = _cupti()
        cupti.call("ActivityRegisterCallbacks", *cupti.callbacks)
        stack.callback(cupti.take)
        for kind in (_KERNEL, _COPY, _MEMSET):
            cupti.call("ActivityEnable", kind)
            stack.callback(cupti.call, "ActivityDisable", kind)
        yield cupti.take
