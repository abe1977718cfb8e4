"""Arrays on the device, exchanged through `__cuda_array_interface__`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.errors import InputError
from trtbuild.gpu.driver import Buffer, Stream, check, cu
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
        if (strides := interface.get("strides")) and math.prod(shape):
            step = dtype.itemsize
            for size, stride in zip(reversed(shape), reversed(strides), strict=True):
                if size != 1 and stride != step:
                    raise InputError(
                        f"the device array for {name} is not contiguous",
                        hint="copy it first, with .contiguous() or ascontiguousarray",
                    )
                step *= size
        return cls(int(interface["data"][0] or 0), shape, dtype, interface.get("stream"), foreign)

    def download(self, stream: Stream) -> Array:
        array = np.empty(self.shape, self.dtype)
        if self.stream is not None:
            stream.wait_for(self.stream)
        stream.copy(array.ctypes.data, self.pointer, array.nbytes)
        stream.synchronize()
        return array
