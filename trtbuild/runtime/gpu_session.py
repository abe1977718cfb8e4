"""A loaded engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import plugins
from trtbuild.artifact.backends import gpu_conflict, loader_for
from trtbuild.artifact.bundle import damaged
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.segments import PlanSegment
from trtbuild.artifact.storage import compiled_in
from trtbuild.backend.libraries import load_libraries
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.gpu.arrays import DeviceArray, is_on_device, taken
from trtbuild.gpu.devices import require_gpu
from trtbuild.gpu.driver import Context, Event, Stream, gpu_holding
from trtbuild.plugins.alarms import Alarms
from trtbuild.precisions import PRECISIONS
from trtbuild.progress import Progress, silent
from trtbuild.runtime.admission import OutOfRangeError, admit, shape_inputs
from trtbuild.runtime.captured import GraphStage
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.plan import Plan
from trtbuild.runtime.reading import read_while_starting
from trtbuild.runtime.replay import Replay
from trtbuild.runtime.session import Session, Specialization
from trtbuild.runtime.stages import load_stages
from trtbuild.runtime.steps import Call, Stage
from trtbuild.runtime.tensors import Tensors
from trtbuild.runtime.tracing import Trace
from trtbuild.shapes.feeds import Array, Feed, by_name, convert
from trtbuild.shapes.ranges import Point, Shape
from trtbuild.shapes.signature import TensorSpec

_SMALL = 1 << 20
"""Padded outputs up to this many bytes are fetched whole, which saves waiting twice."""
_ALIGNMENT = 256
"""What TensorRT asks of a tensor's address."""


class GpuSession(Session):
    """A loaded engine, which takes NumPy arrays, DLPack tensors and `__cuda_array_interface__`."""

    manifest: Manifest
    records_refusals = True

    def __init__(
        self,
        path: PathLike,
        *,
        device: int | None = None,
        stream: int | None = None,
        graphs: int = 16,
        specialization: Specialization | None = None,
        plugin_libraries: Sequence[PathLike] = (),
        record: PathLike | None = None,
        progress: Progress = silent,
        trace: Trace | None = None,
    ) -> None:
        """Load an engine.

        Args:
            device: The GPU. By default the current CUDA context is used, or else GPU 0.
            stream: The handle of a CUDA stream to work on. By default the session has its own.
            graphs: How many shapes keep a CUDA graph. 0 uses none.
            specialization: Whether TensorRT-RTX compiles kernels for each new shape (`eager`).
                By default it does, except for shapes that change with the data.
            plugin_libraries: The libraries that the engine was built with. A manifest names them,
                but they are code, so only the caller can have them loaded.
            record: A range file to which the shapes of the calls are added.
            trace: Is shown the tensors inside plans that were built to be traced, for `--bisect`.
        """
        if graphs < 0 or specialization not in (None, "eager", "none"):
            raise InputError(
                f"cannot load with graphs={graphs} and specialization={specialization!r}",
                hint="graphs is 0 or more, and specialization is 'eager' or 'none'",
            )
        path = Path(path)
        manifest, files = read_while_starting(path, device)
        compiled = compiled_in(manifest, files)
        self.manifest, specialization = manifest, specialization or manifest.specialization
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.precision = manifest.precision
        self.detections = manifest.detections or ()
        self.appended_nms, self.edges = manifest.options.get("append_nms"), manifest.edges
        if (needed := manifest.options.get("plugin_libraries")) and not plugin_libraries:
            raise InputError(
                f"{path} was built with plugins from {', '.join(needed)}",
                hint="give each with --plugin-library, or with load(plugin_libraries=[...])",
            )
        portable = bool(manifest.options.get("version_compatible"))
        backend = loader_for(manifest.backend, portable)
        require_gpu(device or 0)
        self.context = Context(device)
        self.gpu = require_gpu(self.context.index)
        compatibility = manifest.options.get("hardware_compatibility")
        precision = PRECISIONS[manifest.precision]
        if conflict := gpu_conflict(backend, manifest.targets, self.gpu, compatibility, precision):
            raise conflict

        self.recorder = None
        if record is not None:
            from trtbuild.runtime.recording import Recorder

            self.recorder = Recorder(Path(record), manifest.fingerprint["model"], manifest.edges)
        self._lock = threading.Lock()
        self._alarms = Alarms()
        self.shape_inputs = shape_inputs(manifest)
        self._admit = functools.lru_cache(4096)(functools.partial(_admit, manifest))
        self._counts = manifest.counts or {}
        counts = [TensorSpec(name, "int32", ()) for name in dict.fromkeys(self._counts.values())]
        self._results = {spec.name: spec for spec in (*self.outputs, *counts)}
        self.context_memory: int = 0
        """Bytes of working memory that TensorRT needs for the engine's profiles."""
        self._plans = weakref.WeakValueDictionary[str, Plan]()  # By their segments' digests.

        def load_plan(segment: PlanSegment, data: bytes) -> Plan:
            plan = self._plans[segment.digest] = Plan(
                data,
                segment,
                segment.outputs or list(self._results.values()),
                backend=backend,
                gpu=self.gpu,
                specialization=specialization or ("none" if segment.sized_by_data else "eager"),
                version_compatible=portable or bool(manifest.options.get("embed_plugins")),
                uses_tf32=manifest.options.get("tf32", True),
                trace=trace,
                compiled=compiled,
            )
            self.context_memory = max(self.context_memory, plan.engine.device_memory_size_v2)
            return plan

        with self.context:
            if plugin_libraries:  # A bundle with no plan never imports TensorRT.
                load_libraries(backend.module(), plugin_libraries)
            if manifest.has_plugins:
                plugins.register(backend.module())
            if manifest.kernels or compiled:
                from trtbuild.runtime.warming import prepare_kernels

                prepare_kernels(manifest, progress, compiled)
            self.stream = Stream(stream)
            self._read = Event()
            self._memory = Memory(self.stream, manifest.buffers or {})
            tensors = self._tensors = Tensors(manifest, self._memory)
            try:
                self._stages = load_stages(
                    manifest.segments, iter(files), load_plan, tensors, graphs
                )
            except ValueError as error:
                raise damaged(path, str(error)) from error
        self._finalizer = weakref.finalize(self, _release, self.context, self.stream, self._stages)

    @property
    def graphs(self) -> int:
        """How many CUDA graphs are cached now."""
        return sum(stage.graphs for stage in self._stages)

    @property
    def device_memory(self) -> int:
        """The bytes that it holds now for tensors and working memory, weights aside."""
        return self._memory.size

    def _polish(self, feed: Feed, seconds: float) -> None:
        """Time tiles in a new session of kernels alone, which is then only fit to be closed."""
        from trtbuild.runtime.kernel import KernelBinding
        from trtbuild.runtime.polishing import polish

        self.run(feed)
        held = (
            b for stage in self._stages if isinstance(stage, GraphStage) for b in stage.bindings
        )
        with self.context, self._alarms.listening():
            polish([b for b in held if isinstance(b, KernelBinding)], self._memory, seconds)

    def run(self, inputs: object) -> Feed:
        with self._lock, self.context:
            return self._fetched(self._enqueue(inputs), self.outputs)

    def _fetched(self, call: Call, outputs: Sequence[TensorSpec]) -> Feed:
        names = dict.fromkeys([*(spec.name for spec in outputs), *self._counts.values()])
        arrays = {name: self._view(name, call) for name in names if name not in call.contents}
        if sum(arrays[name].nbytes for name in self._counts if name in arrays) > _SMALL:
            arrays = self._trimmed(arrays, self._fetch_counts(call))
        results = call.contents | self._memory.fetch(arrays)
        self._alarms.check()
        for name, count in self._counts.items():
            if name in names:
                results[name] = results[name][: int(results[count])]
        return {spec.name: results[spec.name] for spec in outputs}

    def _step(
        self, inputs: Mapping[str, object], fed: Mapping[str, str], state: dict[str, Any]
    ) -> Feed:
        with self._lock, self.context:
            call = self._enqueue({**state, **inputs})
            results = self._fetched(call, [s for s in self.outputs if s.name not in fed])
            padded = {name: self._view(name, call) for name in fed if name not in call.contents}
            for output, array in self._trimmed(padded, self._fetch_counts(call)).items():
                # A copy, as the session's own buffer serves other callers meanwhile.
                state[fed[output]] = self._memory.kept(array, state.get(fed[output]))
            state.update({fed[name]: call.contents[name] for name in fed if name not in padded})
            return results

    def run_device(
        self, inputs: object, *, trim: bool = True, copy: bool = True
    ) -> dict[str, DeviceArray]:
        """Run, and leave the results on the device, waiting only to trim padded ones.

        They are views of the session's buffers, filled in order on `self.stream`, and the next
        call overwrites them. With `trim=False`, the outputs in `manifest.counts` stay padded, and
        their counts come with them. An index that a kernel finds out of range is raised by
        `synchronize`, or by a later call. With `copy=False`, inputs on the device are read where
        they lie, and each new set of addresses needs a CUDA graph, as a new shape does.
        """
        with self._lock, self.context:
            self._alarms.check()
            call = self._enqueue(inputs, copy=copy)
            for name in self._results.keys() & call.contents.keys():
                if name not in call.shapes or call.contents[name].dtype.hasobject:
                    raise InputError(f"{name} cannot be put on the device", hint="use `run`")
                self._memory.put(name, call.contents[name])
            arrays = {name: self._view(name, call) for name in self._results}
            if not trim or not self._counts:
                return arrays
            arrays = self._trimmed(arrays, self._fetch_counts(call))
            return {spec.name: arrays[spec.name] for spec in self.outputs}

    def _fetch_counts(self, call: Call) -> Feed:
        self._tensors.fetch(self._counts.values(), call)
        return call.contents

    def _trimmed(self, arrays: dict[str, DeviceArray], counts: Feed) -> dict[str, DeviceArray]:
        return arrays | {
            name: replace(arrays[name], shape=(int(counts[count]), *arrays[name].shape[1:]))
            for name, count in self._counts.items()
            if name in arrays
        }

    def synchronize(self) -> None:
        with self.context:
            self.stream.synchronize()
        self._alarms.check()

    def close(self) -> None:
        with self._lock:
            if self.recorder:
                self.recorder.close()
            self._finalizer()
            self._memory = self._tensors.memory = Memory(self.stream, {})

    def _replay(self, feed: Feed) -> Replay:
        first, *others = self._stages
        waits = bool(others or self.manifest.segments[-1].waits) or not isinstance(
            first, GraphStage
        )
        with self.context:
            call, _ = self._begin(feed)
            return Replay(call, self._run, self._tensors, self._results, waits=waits)

    def _enqueue(self, inputs: object, *, copy: bool = True) -> Call:
        call, given = self._begin(inputs, copy=copy)
        is_awaited = any(array.on_loan for array in given)
        if is_awaited and copy:
            self._read.record(self.stream)
        try:
            self._run(call)
        finally:
            if not copy:  # Their owners may refill them as soon as the call returns.
                for stream in {array.stream for array in given if array.stream is not None}:
                    self.stream.hold_back(stream)
            if is_awaited:
                (self._read if copy else self.stream).synchronize()
        return call

    def _run(self, call: Call) -> None:
        with self._alarms.listening():
            for stage in self._stages:
                stage.run(call)

    def _begin(self, inputs: object, *, copy: bool = True) -> tuple[Call, list[DeviceArray]]:
        """Admit a call and put its inputs in place. Also return those that are on the device."""
        if not self._stages:
            raise InputError("the session is closed", hint="load the engine again")
        given = by_name(inputs, self.inputs, "the call")
        arrays = {spec.name: self._accept(spec, given[spec.name]) for spec in self.inputs}
        contents = {name: self._on_host(arrays[name]) for name in self.shape_inputs}
        shapes = {name: array.shape for name, array in arrays.items()}
        values = [tuple(array.ravel().tolist()) for array in contents.values()]
        try:
            call = Call(self._admit(tuple(shapes.values()), tuple(values)), shapes, contents)
        except OutOfRangeError as error:
            if self.recorder and self.records_refusals and error.point:
                self.recorder.add(error.point)
            raise
        if self.recorder:
            self.recorder.add(Point(dict(shapes), dict(zip(contents, values, strict=True))))
        self._memory.loans.clear()
        for name, array in (arrays | contents).items():
            if not copy and isinstance(array, DeviceArray) and array.nbytes:
                self._lend(name, array)
            else:
                self._tensors.give(name, array, call)
        return call, [array for array in arrays.values() if isinstance(array, DeviceArray)]

    def _lend(self, name: str, array: DeviceArray) -> None:
        is_a_result = self._memory.holds(array.pointer)
        if (
            array.pointer % _ALIGNMENT
            or is_a_result
            or gpu_holding(array.pointer) != self.gpu.index
        ):
            raise InputError(
                f"the device array for {name} cannot be read where it lies",
                f"it must be on GPU {self.gpu.index}, aligned to {_ALIGNMENT} bytes, "
                "and no result of this session",
                hint="leave copy=False out",
            )
        self._memory.lend(name, array)

    def _view(self, name: str, call: Call) -> DeviceArray:
        return self._memory.view(name, call.shapes[name], np.dtype(self._results[name].dtype))

    def _accept(self, spec: TensorSpec, value: object) -> Array | DeviceArray:
        if not isinstance(value, DeviceArray):
            if not is_on_device(value):
                return convert(value, spec, "the call")
            value = taken(spec.name, value, self.stream, self.gpu.index)
        wanted = np.dtype(spec.dtype)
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


def _release(context: Context, stream: Stream, stages: list[Stage]) -> None:
    with context:
        stream.synchronize()
        while stages:
            stages.pop().close()
