"""A call's tensors, each of which is on the device, on the host, or both."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.segments import ControlSegment
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.steps import Call
from trtbuild.shapes.feeds import Array


class Tensors:
    """A tensor is on the host if a call has its contents. One that the GPU reads is there too."""

    def __init__(self, manifest: Manifest, memory: Memory) -> None:
        self.memory = memory
        specs = [*manifest.outputs, *manifest.inputs]
        self._read_on_the_device: set[str] = set()
        for segment in manifest.segments:
            specs += segment.outputs or ()
            if isinstance(segment, ControlSegment):
                specs += [spec for body in segment.bodies for spec in body.inputs]
            elif segment.kind != "host":
                given = [spec.name for spec in manifest.inputs]
                self._read_on_the_device.update(given if segment.inputs is None else segment.inputs)
        self.dtypes = {spec.name: spec.dtype for spec in specs}
        self.dtypes |= dict.fromkeys((manifest.counts or {}).values(), "int32")

    def view(self, name: str, call: Call) -> DeviceArray:
        return self.memory.view(name, call.shapes[name], np.dtype(self.dtypes[name]))

    def is_uploaded(self, name: str) -> bool:
        return name in self._read_on_the_device

    def fetch(self, names: Iterable[str], call: Call) -> None:
        """Bring them to the host, for one wait, unless they are there."""
        if absent := {name: self.view(name, call) for name in names if name not in call.contents}:
            call.contents |= self.memory.fetch(absent)

    def give(self, name: str, array: Array | DeviceArray, call: Call) -> None:
        """Set a tensor's contents. On the host, those may also be a sequence or a map."""
        if isinstance(array, DeviceArray):
            call.contents.pop(name, None)
        else:
            call.contents[name] = array
        if isinstance(array, np.ndarray | DeviceArray):
            call.shapes[name] = array.shape
        if isinstance(array, DeviceArray) or name in self._read_on_the_device:
            self.memory.put(name, array)

    def get(self, name: str, call: Call) -> Array | DeviceArray:
        return call.contents[name] if name in call.contents else self.view(name, call)
