"""Arrays on the device, exchanged through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtbuild.errors import InputError
from trtbuild.gpu import dlpack
from trtbuild.gpu.driver import Buffer, Context, Stream, check, cu, gpu_holding
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape


@dataclass(slots=True)
class DeviceArray:
    """A contiguous view. It keeps its memory alive, and knows the stream that fills it."""

    pointer: int
    shape: Shape
    dtype: np.dtype[Any]
    stream: int | None
    owner: object
    on_loan: bool = False
    """Whether its owner, whose stream is not known, may reuse it as soon as the call returns."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.nbytes else 0, False),
            "strides": None,
            "stream": 1 if self.stream == 0 else self.stream,  # 1 names the default stream.
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, gpu_holding(self.pointer)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return a capsule, and order the reader's `stream` after the work that fills it."""
        with Context.holding(self.pointer) as context:
            own, array = Stream(self.stream or 0), self
            if dl_device and dl_device[0] == dlpack.CPU and copy is not False:
                return self.download(own).__dlpack__()
            if dl_device and tuple(dl_device) != (dlpack.CUDA, context.index):
                raise BufferError(f"the array is on GPU {context.index}")
            if copy:
                buffer = Buffer(self.nbytes)
                own.copy(buffer.pointer, self.pointer, self.nbytes)
                array = DeviceArray(buffer.pointer, self.shape, self.dtype, own.handle, buffer)
            if stream != -1 and array.stream is not None:
                own.hold_back(stream or 1)
        layout = dlpack.Layout(array.pointer, self.shape, self.dtype, None)
        return dlpack.capsule(layout, context.index, array, max_version)

    @classmethod
    def upload(cls, array: Array) -> DeviceArray:
        """Return a copy in the current context, complete on return."""
        array, buffer = np.asarray(array, order="C"), Buffer(array.nbytes)
        if array.nbytes:
            check(cu.cuMemcpyHtoD(buffer.pointer, array.ctypes.data, array.nbytes))
            check(cu.cuStreamSynchronize(0))
        return cls(buffer.pointer, array.shape, array.dtype, None, buffer)

    @classmethod
    def borrow(cls, name: str, foreign: Any, interface: dict[str, Any]) -> DeviceArray:
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        layout = dlpack.Layout(
            int(interface["data"][0] or 0), shape, dtype, interface.get("strides")
        )
        return _viewed(name, layout, interface.get("stream"), foreign)

    def download(self, stream: Stream) -> Array:
        array = np.empty(self.shape, self.dtype)
        if self.stream is not None:
            stream.wait_for(self.stream)
        stream.copy(array.ctypes.data, self.pointer, array.nbytes)
        stream.synchronize()
        return array


def is_on_device(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if hasattr(value, "__dlpack_device__") and not isinstance(value, DeviceArray):
        with suppress(BufferError, RuntimeError, ValueError):  # Reading it will say why.
            return value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        return False
    return hasattr(value, "__cuda_array_interface__")


def taken(name: str, value: Any, reader: Stream, gpu: int) -> DeviceArray:
    """Return a view of any library's array on a GPU, for work on `reader` to read."""
    if isinstance(value, DeviceArray):
        return value
    try:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return _of_torch(name, value, torch, gpu)
        if not hasattr(value, "__dlpack__"):
            return DeviceArray.borrow(name, value, value.__cuda_array_interface__)
        cupy = sys.modules.get("cupy")
        if cupy and isinstance(value, cupy.ndarray) and value.device.id == gpu:
            made = value.__dlpack__(stream=-1)
            return _viewed(name, dlpack.read(made), cupy.cuda.get_current_stream().ptr, made)
        made = value.__dlpack__(stream=reader.handle or 1)
        return replace(_viewed(name, dlpack.read(made), None, made), on_loan=True)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the device array for {name} cannot be read",
            str(error),
            hint="give a dense array that lies on one GPU",
        ) from error


def _of_torch(name: str, tensor: Any, torch: Any, gpu: int) -> DeviceArray:
    """Return a view with PyTorch's current stream, which neither protocol would tell."""
    if tensor.is_neg():  # DLPack would lose the sign.
        tensor = tensor.resolve_neg()
    made, stream = torch.to_dlpack(tensor), torch.cuda.current_stream(tensor.device)
    if tensor.device.index == gpu:
        return _viewed(name, dlpack.read(made), stream.cuda_stream, made)
    stream.synchronize()
    return replace(_viewed(name, dlpack.read(made), None, made), on_loan=True)


def _viewed(name: str, layout: dlpack.Layout, stream: int | None, owner: object) -> DeviceArray:
    pointer, shape, dtype, strides = layout
    if strides and math.prod(shape):
        step = dtype.itemsize
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            if size != 1 and stride != step:
                raise InputError(
                    f"the device array for {name} is not contiguous",
                    hint="copy it first, with .contiguous() or ascontiguousarray",
                )
            step *= size
    return DeviceArray(pointer, shape, dtype, stream, owner)
