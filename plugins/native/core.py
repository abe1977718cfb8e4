"""Run a launch description through the library's core, as a plan does, but with no TensorRT."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from trtbuild.errors import MachineError
from trtbuild.files import PathLike
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.spec import Tensors

_DIMS, _ADDRESSES = (POINTER(c_int64), c_size_t), POINTER(c_uint64)
_PARAMETERS: dict[str, Sequence[Any]] = {
    "create": (c_char_p, c_size_t, POINTER(c_void_p)),
    "clone": (c_void_p, POINTER(c_void_p)),
    "destroy": (c_void_p,),
    "workspace": (c_void_p, *_DIMS, POINTER(c_int64)),
    "load": (c_void_p,),
    "enqueue": (c_void_p, *_DIMS, _ADDRESSES, c_void_p),
    "dry_run": (c_void_p, c_int, c_int, *_DIMS, _ADDRESSES, POINTER(c_char_p)),
}


def _checked(error: bytes | None, *_: Any) -> Any:
    if error:
        raise MachineError(error.decode(errors="replace"))


@functools.cache
def _open(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, parameters in _PARAMETERS.items():
        function = getattr(library, f"trtbuild_{name}")
        function.argtypes, function.errcheck = parameters, _checked
        function.restype = None if name == "destroy" else c_char_p
    return library


def _dims(tensors: Tensors) -> tuple[Any, int]:
    dims = [dim for tensor in tensors for dim in tensor.shape]
    return (c_int64 * len(dims))(*dims), len(dims)


class NativeKernel:
    """One node. `tensors` are its inputs and then its outputs. Each thread needs its own clone."""

    def __init__(self, library: PathLike, source: bytes | NativeKernel) -> None:
        """Read a description, or clone another kernel."""
        self._core, self._handle = _open(os.path.abspath(library)), c_void_p()
        if isinstance(source, NativeKernel):
            self._core.trtbuild_clone(source._handle, byref(self._handle))
        else:
            self._core.trtbuild_create(source, len(source), byref(self._handle))
        weakref.finalize(self, self._core.trtbuild_destroy, self._handle).atexit = False

    @staticmethod
    def open(library: PathLike) -> None:
        _open(os.path.abspath(library))

    def workspace(self, tensors: Tensors) -> int:
        self._core.trtbuild_workspace(self._handle, *_dims(tensors), byref(size := c_int64()))
        return size.value

    def load(self) -> None:
        """Load its code into the current CUDA context."""
        self._core.trtbuild_load(self._handle)

    def _call(self, tensors: Tensors, workspace: int) -> tuple[Any, ...]:
        addresses = [*(tensor.pointer for tensor in tensors), workspace]
        return *_dims(tensors), (c_uint64 * len(addresses))(*addresses)

    def bound(self, tensors: Tensors, workspace: int, stream: int) -> Callable[[], object]:
        """Return a function that enqueues it, for as long as this kernel lives."""
        arguments = *self._call(tensors, workspace), c_void_p(stream)
        return functools.partial(self._core.trtbuild_enqueue, self._handle, *arguments)

    def shaped(self, tensors: Tensors) -> Callable[[Sequence[int], int], object]:
        """Return a function that enqueues it, given the tensors' and the workspace's addresses."""
        enqueue, dims, kind = (
            self._core.trtbuild_enqueue,
            _dims(tensors),
            c_uint64 * (len(tensors) + 1),
        )
        return lambda addresses, stream: enqueue(self._handle, *dims, kind(*addresses), stream)

    def dry_run(self, device: Device, tensors: Tensors, workspace: int) -> list[Any]:
        """Return the steps that it would enqueue on such a GPU, as src/dry_run.h spells them."""
        gpu, text = (device.architecture, device.processors), c_char_p()
        self._core.trtbuild_dry_run(
            self._handle, *gpu, *self._call(tensors, workspace), byref(text)
        )
        return list(json.loads(text.value or b""))
