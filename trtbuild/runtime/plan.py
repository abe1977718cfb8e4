"""One TensorRT plan as a step."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from trtbuild.artifact.backends import Backend
from trtbuild.artifact.segments import PlanSegment
from trtbuild.backend import tf32
from trtbuild.backend.log import Log
from trtbuild.errors import InputError, MachineError
from trtbuild.gpu.devices import Gpu
from trtbuild.gpu.driver import Stream
from trtbuild.runtime import host_memory
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.runtime.kernel_cache import KernelCache
from trtbuild.runtime.memory import SCRATCH, Memory
from trtbuild.runtime.session import Specialization
from trtbuild.runtime.steps import Call, HostSizes
from trtbuild.runtime.tracing import Trace, Tracer
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Point, Shape, excesses
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)

_logs: dict[str, Log] = {}
"""TensorRT keeps the first logger that it is given for the life of the process."""

SHAPES_A_CONTEXT = 512
"""TensorRT-RTX 1.6 takes host memory at each change of a context's shapes, about 1 KB a layer, and
gives it back only with the context. So a context is replaced after this many."""


class Plan:
    def __init__(
        self,
        data: bytes,
        segment: PlanSegment,
        outputs: Sequence[TensorSpec],
        *,
        backend: Backend,
        gpu: Gpu,
        specialization: Specialization,
        version_compatible: bool = False,
        uses_tf32: bool = True,
        trace: Trace | None = None,
        compiled: Mapping[str, bytes] | None = None,
    ) -> None:
        self.trace = trace
        trt = self.trt = backend.module()
        if backend.name not in _logs:
            _logs[backend.name] = Log(trt, lambda level, text: log.log(level, "TensorRT: %s", text))
        self.log = _logs[backend.name]
        self.log.cause()
        if not backend.is_rtx:
            trt.init_libnvinfer_plugins(self.log.logger, "")
        self._runtime = trt.Runtime(self.log.logger)
        if version_compatible:  # Such a plan carries its own runtime.
            self._runtime.engine_host_code_allowed = True
        engine = self.engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise MachineError(
                f"{backend} cannot load the engine on {gpu}",
                self.log.cause(),
                hint="run `trtbuild doctor`, and build the engine again for this GPU",
            )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.fed = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        shape_only = segment.carriers or {}
        self.shape_only, self.lengths = list(shape_only), HostSizes([list(shape_only.values())])
        self.profiles = segment.profiles
        self.inputs = [
            name for name in self.fed if name not in shape_only
        ] + self.lengths.shapes_read
        on_host = {n for n in names if engine.get_tensor_location(n) == trt.TensorLocation.HOST}
        self.fed_on_host = [name for name in self.fed if name in on_host]
        self.host_inputs = self.fed_on_host + self.lengths.contents_read
        self.host_outputs = on_host.difference(self.fed)
        self.outputs = {spec.name: np.dtype(spec.dtype) for spec in outputs if spec.name in names}
        self.waits = bool(segment.waits)

        self._config: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._cache = None
        self._environment: Callable[[], AbstractContextManager[None]] = nullcontext
        if backend.is_rtx:
            tf32.announce(uses_tf32)
            self._environment = functools.partial(tf32.matching, uses_tf32)
            strategy, self._config = self._config, engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(strategy)
            self._config.dynamic_shapes_kernel_specialization_strategy = getattr(
                trt.DynamicShapesKernelSpecializationStrategy, specialization.upper()
            )
            key = segment.digest[:32], gpu.target, backend.version, specialization, tf32.in_force()
            self._cache = KernelCache(self._config, "-".join(map(str, key)), compiled or {})

    def bind(self) -> PlanBinding:
        return PlanBinding(self, self.new_context())

    def new_context(self) -> Any:
        with self._environment():
            context = self.engine.create_execution_context(self._config)
        if context is None:
            cause = self.log.cause()
            raise MachineError(
                "TensorRT cannot make an execution context",
                cause,
                hint="free some GPU memory, or load with fewer `graphs`"
                if "memory" in cause.lower()
                else "build with another --precision, or as a bundle with --plugins all",
            )
        if context.nvtx_verbosity == self.trt.ProfilingVerbosity.DETAILED:  # It slows each call.
            context.nvtx_verbosity = self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return context

    def compact(self) -> None:
        if self._cache:
            self._cache.reload()

    def close(self) -> None:
        if self._cache:
            self._cache.save()


class PlanBinding:
    def __init__(self, plan: Plan, context: Any) -> None:
        self._context = context  # First, so that it is destroyed before the plan.
        self._plan = plan
        self._contents: Feed = {}
        self._late: dict[str, Shape] = {}
        self._allocator: Any = None
        self._tracer: Tracer | None = None
        self._shapes_given = 0
        self._idle = False
        self.capturable = True

    def prepare(self, call: Call, memory: Memory) -> None:
        if self._shapes_given == SHAPES_A_CONTEXT:
            self._context = None  # First, so that there is never a need for room for both.
            self._context, self._shapes_given = self._plan.new_context(), 0
            self._tracer = None
            host_memory.trim()
        self._shapes_given += 1
        plan, context = self._plan, self._context
        if context.active_optimization_profile != call.profile:
            context.set_optimization_profile_async(call.profile, memory.stream.handle)
        for name, length in zip(plan.shape_only, *plan.lengths.at(call), strict=True):
            call.shapes[name] = (length,)
            memory.reserve(name, 4 * length)
        self._check_range(call)
        self._contents = {name: call.contents[name].copy() for name in plan.fed_on_host}
        for name, array in self._contents.items():
            context.set_tensor_address(name, array.ctypes.data)
        accepted = all(context.set_input_shape(name, call.shapes[name]) for name in plan.fed)
        if not accepted or not self._shapes_follow():
            raise InputError(
                f"the engine cannot take {Point({n: call.shapes[n] for n in plan.fed})}",
                plan.log.cause(),
                hint="the shapes are within its profile, but the model does not run at them",
            )
        self._idle = True
        self._late.clear()
        for name, dtype in plan.outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            self._idle &= 0 in shape
            if min(shape, default=0) < 0:
                self._late[name] = ()
                context.set_output_allocator(name, self._output_allocator(memory))
                continue
            call.shapes[name] = shape
            memory.reserve(name, math.prod(shape) * dtype.itemsize)
            if name in plan.host_outputs:
                self._contents[name] = np.empty(shape, dtype)
                context.set_tensor_address(name, self._contents[name].ctypes.data)
        memory.reserve(SCRATCH, plan.engine.get_device_memory_size_for_profile_v2(call.profile))
        if plan.trace and not self._tracer:
            self._tracer = Tracer(plan.trt, plan.engine, context, plan.trace)
        self.capturable = not (self._late or plan.host_outputs or plan.trace)

    def _check_range(self, call: Call) -> None:
        if not self._plan.profiles:
            return
        profile = self._plan.profiles[call.profile]
        values = {n: tuple(call.contents[n].ravel().tolist()) for n in self._plan.fed_on_host}
        checked = {n: r if n in values else replace(r, values=None) for n, r in profile.items()}
        if beyond := excesses(checked, Point(call.shapes, values)):
            error = OutOfRangeError(
                "a tensor inside the bundle is outside the range that it was built for",
                *map(str, beyond),
                hint="its size depends on the data, so add such samples with "
                "`trtbuild collect --append` and build again, raise --headroom, or use --rebuild",
            )
            error.factor = max(each.size / max(each.bound, 1) for each in beyond)
            raise error

    def _shapes_follow(self) -> bool:
        try:
            return not self._context.infer_shapes()
        except RuntimeError:
            return False

    def _output_allocator(self, memory: Memory) -> Any:
        """Return an allocator for the outputs whose size TensorRT learns as it runs."""
        late = self._late

        def reallocate(_: object, name: str, old: int, size: int, *rest: int) -> int:
            return memory.reserve(name, size).pointer

        def notify_shape(_: object, name: str, shape: Sequence[int]) -> None:
            late[name] = tuple(shape)

        methods = {
            "reallocate_output": reallocate,
            "reallocate_output_async": reallocate,
            "notify_shape": notify_shape,
        }
        if self._allocator is None:  # The context keeps every one that it is given.
            self._allocator = type("Allocator", (self._plan.trt.IOutputAllocator,), methods)()
        return self._allocator

    def enqueue(self, memory: Memory, stream: Stream) -> None:
        plan, context = self._plan, self._context
        if self._idle:  # Every output is empty, and TensorRT fails on some empty inputs.
            return
        for name in (*plan.fed, *plan.outputs):
            if name not in self._contents and name not in self._late:
                context.set_tensor_address(name, memory.buffer(name).pointer)
        scratch = memory.buffer(SCRATCH)
        context.set_device_memory(scratch.pointer, scratch.size)
        with self._tracer.listening(stream) if self._tracer else nullcontext():
            succeeded = context.execute_async_v3(stream.handle)
        if not succeeded:
            raise MachineError(
                "TensorRT failed to run the engine", plan.log.cause(), hint="run `trtbuild doctor`"
            )
        if self.capturable and stream is memory.stream and hasattr(context, "is_stream_capturable"):
            self.capturable = context.is_stream_capturable(stream.handle)
        for name in plan.host_outputs:
            memory.wait()
            memory.put(name, self._contents[name])

    def finish(self, call: Call, memory: Memory) -> None:
        if self._late:
            memory.wait()
            call.shapes.update(self._late)
            for name in self._late:
                memory.reserve(name, 0)
