"""A session's device and pinned memory, which grows to the largest call and is then reused."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Buffer, Loan, PinnedBuffer, Stream
from trtbuild.shapes.feeds import Array, Feed
from trtbuild.shapes.ranges import Shape

SCRATCH = ("scratch",)
"""The buffer that all steps share for their working memory. It is no tensor's name."""


def _roomy(size: int, old: int) -> int:
    """Grow by at least a half, so that a slowly growing input causes few allocations."""
    return max(size, old * 3 // 2)


class Memory:
    def __init__(self, stream: Stream, homes: Mapping[Any, Hashable]) -> None:
        """Share a buffer among the tensors that `homes` maps to one key."""
        self.stream = stream
        self.generation = 0
        """Goes up whenever an address changes."""
        self.loans: dict[Hashable, Loan] = {}
        """The caller's own memory, where it stands in for buffers during this call."""
        self._homes = homes
        self._buffers: dict[Hashable, Buffer] = {}
        self._pinned: dict[tuple[str, str], PinnedBuffer] = {}
        self._uploading: set[str] = set()

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def buffer(self, name: Hashable) -> Buffer:
        home = self._homes.get(name, name)
        return self.loans.get(home) or self._buffers[home]

    def holds(self, pointer: int) -> bool:
        return any(0 <= pointer - own.pointer < own.size for own in self._buffers.values())

    def lend(self, name: str, array: DeviceArray) -> None:
        """Read a tensor where it lies, until `loans` is cleared."""
        if array.stream is not None:
            self.stream.wait_for(array.stream)
        self.loans[self._homes.get(name, name)] = Loan(array.pointer, array.nbytes, array)

    def view(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        buffer = self.buffer(name)
        return DeviceArray(buffer.pointer, shape, dtype, self.stream.handle, (buffer, self.stream))

    def reserve(self, name: Hashable, size: int) -> Buffer:
        """Return the tensor's buffer, with its contents, grown to `size` if need be."""
        home = self._homes.get(name, name)
        old = self.loans.get(home) or self._buffers.get(home)
        if old is not None and old.size >= size:
            return old
        new = self._buffers[home] = Buffer(_roomy(size, old.size if old else 0))
        if old is not None:
            self.stream.copy(new.pointer, old.pointer, old.size)
            self.stream.synchronize()
            self.generation += 1
        return new

    def _staging(self, direction: str, name: str, size: int) -> PinnedBuffer:
        old = self._pinned.get((direction, name))
        if old is None or old.size < size:
            old = self._pinned[direction, name] = PinnedBuffer(_roomy(size, old.size if old else 0))
        return old

    def put(self, name: str, array: Array | DeviceArray) -> None:
        size = array.nbytes
        target = self.reserve(name, size).pointer
        if isinstance(array, DeviceArray):
            if array.stream is not None:
                self.stream.wait_for(array.stream)
            self.stream.copy(target, array.pointer, size)
            if array.stream is not None:  # Its owner may refill it as soon as the call returns.
                self.stream.hold_back(array.stream)
            return
        if name in self._uploading:  # The last upload may still be reading the staging buffer.
            self.wait()
        staging = self._staging("up", name, size)
        np.copyto(staging.view(array.shape, array.dtype), array)
        self.stream.copy(target, staging.pointer, size)
        self._uploading.add(name)

    def upload(self, name: str, size: int, stream: Stream) -> None:
        """Copy once more what `put` last took from the host."""
        stream.copy(self.buffer(name).pointer, self._pinned["up", name].pointer, size)

    def kept(self, array: DeviceArray, old: object) -> DeviceArray:
        """Return a copy in a buffer of its own: that of `old`, an earlier copy, if it fits."""
        buffer = old.owner if isinstance(old, DeviceArray) else None
        if not isinstance(buffer, Buffer) or buffer.size < array.nbytes:
            buffer = Buffer(2 * array.nbytes if buffer else array.nbytes)
        self.stream.copy(buffer.pointer, array.pointer, array.nbytes)
        return DeviceArray(buffer.pointer, array.shape, array.dtype, self.stream.handle, buffer)

    def download(self, arrays: Mapping[str, DeviceArray], stream: Stream) -> Feed:
        """Start copies to pinned memory, and return views of that."""
        views = {}
        for name, array in arrays.items():
            staging = self._staging("down", name, array.nbytes)
            stream.copy(staging.pointer, array.pointer, array.nbytes)
            views[name] = staging.view(array.shape, array.dtype)
        return views

    def fetch(self, arrays: Mapping[str, DeviceArray]) -> Feed:
        """Return copies on the host, for one wait."""
        views = self.download(arrays, self.stream)
        self.wait()
        return {name: view.copy() for name, view in views.items()}

    def wait(self) -> None:
        self.stream.synchronize()
        self._uploading.clear()
