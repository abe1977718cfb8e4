"""A loaded engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtbuild.engine.backends import gpu_conflict, loader_for
from trtbuild.engine.manifest import Manifest, read_manifest, read_plan
from trtbuild.errors import InputError
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.devices import require_gpu
from trtbuild.gpu.driver import Context, Stream
from trtbuild.runtime.admission import admit, shape_inputs
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.plan import Plan
from trtbuild.runtime.session import Session, Specialization
from trtbuild.runtime.steps import Call
from trtbuild.runtime.stretch import Stretch
from trtbuild.shapes.feeds import Array, Feed, by_name, convert
from trtbuild.shapes.ranges import Point, Shape
from trtbuild.shapes.signature import TensorSpec


class GpuSession(Session):
    """Inputs are NumPy arrays, or anything with `__cuda_array_interface__`."""

    manifest: Manifest

    def __init__(
        self,
        path: Path,
        *,
        device: int | None = None,
        stream: int | None = None,
        graphs: int = 16,
        specialization: Specialization | None = None,
    ) -> None:
        """
        Args:
            device: The GPU. By default the current CUDA context is used, or else GPU 0.
            stream: The handle of a CUDA stream to work on. By default the session has its own.
            graphs: How many shapes keep a CUDA graph. 0 uses none.
            specialization: Whether TensorRT-RTX compiles kernels for each new shape (`eager`).
        """
        if graphs < 0 or specialization not in (None, "eager", "none"):
            raise InputError(
                f"cannot load with graphs={graphs} and specialization={specialization!r}",
                hint="graphs is 0 or more, and specialization is 'eager' or 'none'",
            )
        manifest = self.manifest = read_manifest(path)
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.precision = manifest.precision
        segment = manifest.segments[0]
        data = read_plan(path, segment)
        portable = bool(manifest.options.get("version_compatible"))
        backend = loader_for(manifest.backend, portable)
        require_gpu(device or 0)
        self.context = Context(device)
        self.gpu = require_gpu(self.context.index)
        compatibility = manifest.options.get("hardware_compatibility")
        if conflict := gpu_conflict(backend, manifest.targets, self.gpu, compatibility):
            raise conflict

        self._lock = threading.Lock()
        self._shape_inputs = shape_inputs(manifest)
        self._admit = functools.lru_cache(4096)(functools.partial(_admit, manifest))
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in (*self.inputs, *self.outputs)}
        with self.context:
            self.stream = Stream(stream)
            self._memory = Memory(self.stream, {})
            plan = Plan(
                data,
                segment.digest,
                manifest.outputs,
                backend=backend,
                gpu=self.gpu,
                specialization=specialization or "eager",
                version_compatible=portable,
            )
            self.context_memory: int = plan.engine.device_memory_size_v2
            """Bytes of working memory that TensorRT needs for the engine's profiles."""
            self._stretches = [Stretch([plan], self._memory, graphs)]
        self._finalizer = weakref.finalize(
            self, _release, self.context, self.stream, self._stretches
        )

    @property
    def graphs(self) -> int:
        """How many CUDA graphs are cached now."""
        return sum(stretch.graphs for stretch in self._stretches)

    def run(self, inputs: object) -> Feed:
        with self._lock, self.context:
            return self._memory.fetch(self._enqueue(inputs))

    def run_device(self, inputs: object) -> dict[str, DeviceArray]:
        """Like `run`, but it does not wait, and the results stay on the device.

        They are views of the session's buffers, filled in order on `self.stream`, and the next
        call overwrites them.
        """
        with self._lock, self.context:
            return self._enqueue(inputs)

    def synchronize(self) -> None:
        with self.context:
            self.stream.synchronize()

    def close(self) -> None:
        with self._lock:
            self._finalizer()
            self._memory = Memory(self.stream, {})

    def _enqueue(self, inputs: object) -> dict[str, DeviceArray]:
        if not self._stretches:
            raise InputError("the session is closed", hint="load the engine again")
        given = by_name(inputs, self.inputs, "the call")
        arrays = {spec.name: self._accept(spec, given[spec.name]) for spec in self.inputs}
        contents = {name: self._on_host(arrays[name]) for name in self._shape_inputs}
        shapes = {name: array.shape for name, array in arrays.items()}
        values = [tuple(array.ravel().tolist()) for array in contents.values()]
        call = Call(self._admit(tuple(shapes.values()), tuple(values)), shapes, contents)
        for name, array in arrays.items():
            self._memory.put(name, array)
        for stretch in self._stretches:
            stretch.run(call)
        return {spec.name: self._view(spec.name, shapes[spec.name]) for spec in self.outputs}

    def _view(self, name: str, shape: Shape) -> DeviceArray:
        buffer = self._memory.buffer(name)
        return DeviceArray(buffer.pointer, shape, self._dtypes[name], self.stream.handle, buffer)

    def _accept(self, spec: TensorSpec, value: object) -> Array | DeviceArray:
        if not isinstance(value, DeviceArray):
            interface = getattr(value, "__cuda_array_interface__", None)
            if interface is None:
                return convert(value, spec, "the call")
            value = DeviceArray.borrow(spec.name, value, interface)
        wanted = self._dtypes[spec.name]
        if value.dtype != wanted and value.dtype.str != wanted.str.replace("<V", "|V"):
            raise InputError(
                f"the device array for {spec.name} holds {value.dtype}, not {wanted}",
                hint="convert it first; only arrays on the host are converted for you",
            )
        return value

    def _on_host(self, array: Array | DeviceArray) -> Array:
        return array.download(self.stream) if isinstance(array, DeviceArray) else array


def _admit(manifest: Manifest, shapes: Sequence[Shape], values: Sequence[Shape]) -> int:
    names = [spec.name for spec in manifest.inputs]
    contents = dict(zip(shape_inputs(manifest), values, strict=True))
    return admit(manifest, Point(dict(zip(names, shapes, strict=True)), contents))


def _release(context: Context, stream: Stream, stretches: list[Stretch]) -> None:
    with context:
        stream.synchronize()
        while stretches:
            stretches.pop().close()
