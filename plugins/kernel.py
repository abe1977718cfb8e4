"""Load an operator's kernels into the current CUDA context, and enqueue them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trtbuild.errors import MachineError
from trtbuild.gpu.driver import check, cu
from trtbuild.plugins import cubins
from trtbuild.plugins.alarms import LISTENING
from trtbuild.plugins.arguments import Argument, packed
from trtbuild.plugins.compiler import Device, Program, cubin
from trtbuild.plugins.description import record
from trtbuild.plugins.launch import Launch, Launcher, Memset
from trtbuild.plugins.spec import Operator, Tensor, Tensors, scratch_offsets
from trtbuild.plugins.tensor_maps import encoded

if TYPE_CHECKING:
    from trtbuild.plugins.native.hosting import Hosted

_MOST_REPEATS = 64
"""The library is quicker for new addresses, and a launch that Python has prepared for the same."""
_LAUNCH = cu.CUlaunchAttributeID
_OF = cu.CUfunction_attribute
_MOST_SHARED = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN


def current_device() -> Device:
    return _device(int(check(cu.cuCtxGetDevice())))


@functools.cache
def _device(index: int) -> Device:
    kinds = cu.CUdevice_attribute
    major, minor, processors = (
        check(cu.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), index))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    return Device(major * 10 + minor, processors)


def _loaded(program: Program, architecture: int) -> tuple[Any, bytes]:
    if code := cubins.stored(program, architecture):
        try:
            return check(cu.cuModuleLoadData(code)), code
        except MachineError as error:  # It may be from a later CUDA than the driver's.
            cubins.withdraw(program, architecture, error.message)
    return check(cu.cuModuleLoadData(code := cubin(program, architecture))), code


class _Module:
    def __init__(self, program: Program) -> None:
        self.device = current_device()
        module, self.code = _loaded(program, self.device.architecture)
        count = check(cu.cuModuleGetFunctionCount(module))
        self.functions = {}
        for function in check(cu.cuModuleEnumerateFunctions(count, module)):
            check(cu.cuFuncLoad(function))  # Or the first launch would load it, and may wait.
            static = check(cu.cuFuncGetAttribute(_OF.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            most = check(cu.cuDeviceGetAttribute(_MOST_SHARED, check(cu.cuCtxGetDevice())))
            dynamic = _OF.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, dynamic, most - static))
            if self.device.architecture == 90:
                large = _OF.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                check(cu.cuFuncSetAttribute(function, large, 1))
            self.functions[check(cu.cuFuncGetName(function)).decode()] = function


@functools.cache
def _module(program: Program, context: int) -> _Module:
    return _Module(program)


@functools.lru_cache(4096)
def _hosted(library: str, operator: Operator, program: Program, module: _Module, *_: Any) -> Hosted:
    from trtbuild.plugins.native.hosting import Hosted

    return Hosted(library, operator, program, module.device, module.code)


def _value(given: Argument) -> Any:
    if given.kind == "alarm":
        alarms = LISTENING.get()
        return ctypes.c_void_p(alarms.address(given.value) if alarms else None)
    return encoded(given.value) if given.kind == "tensor map" else packed(given)


class Kernel:
    """An operator ready for one set of shapes. Making it may compile; calling it never does."""

    def __init__(
        self,
        operator: Operator,
        inputs: Tensors,
        outputs: Tensors,
        program: Program | None = None,
        *,
        natively: bool = True,
    ) -> None:
        """With `natively`, the library that TRTBUILD_LIBRARY names enqueues it, if there is one."""
        self._operator, self._tensors = operator, (inputs, outputs)
        context = check(cu.cuCtxGetId(check(cu.cuCtxGetCurrent())))
        self._program = program = program or operator.variants(inputs, outputs, current_device())[0]
        self._module = _module(program, int(context))
        self.workspace = scratch_offsets(operator.workspace(inputs, outputs))[-1]
        self._native: Callable[[Sequence[int], int], None] | None = None
        if natively and (library := os.environ.get("TRTBUILD_LIBRARY")):
            forms = tuple((len(x.shape), x.dtype) for x in (*inputs, *outputs))
            hosted = _hosted(library, operator, program, self._module, program.settings, forms)
            self._native = hosted.launcher_for(inputs, outputs)
        self._ready: tuple[object, list[Callable[[], Any]]] = None, []
        self._latest: object = None
        self._repeats = 0

    def __call__(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        """Enqueue it on raw pointers, with at least `self.workspace` bytes at `workspace`."""
        key, calls = self._ready
        if key != (now := (*inputs, *outputs, workspace, stream, LISTENING.get())):
            addresses = *inputs, *outputs, workspace
            is_aligned = not any(at % 16 for at in addresses)
            self._operator.require(is_aligned, "its tensors aligned to 16 bytes")
            self._repeats = self._repeats + 1 if now == self._latest else 0
            self._latest = now
            if self._native and self._repeats < _MOST_REPEATS:
                return self._native(addresses, stream)
            calls = self._calls(inputs, outputs, workspace, stream)
            self._ready = now, calls
        for call in calls:
            check(call())
        return None

    def _calls(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> list[Callable[[], Any]]:
        given, made = (
            [Tensor(x.shape, x.dtype, at) for x, at in zip(*side, strict=True)]
            for side in zip(self._tensors, (inputs, outputs), strict=True)
        )
        gpu = Launcher(self._program, self._module.device.processors)
        steps = record(self._operator, gpu, given, made, workspace).steps
        return [call for step in steps if (call := self._prepared(step, stream))]

    def _prepared(self, step: Launch | Memset, stream: int) -> Callable[[], Any] | None:
        if isinstance(step, Memset):
            return (
                functools.partial(cu.cuMemsetD8Async, step.address, 0, step.size, stream)
                if step.size
                else None
            )
        if 0 in step.grid:
            return None
        values = [*map(_value, step.arguments)]
        function = self._module.functions[step.kernel]
        table: Any = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        table.values = values  # It holds only their addresses.
        config, extras = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
        config.sharedMemBytes, config.hStream = step.shared, stream
        if step.pdl and self._module.device.architecture >= 90:
            extras.append(extra := cu.CUlaunchAttribute())
            extra.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            extra.value.programmaticStreamSerializationAllowed = 1
        if step.cooperative:
            extras.append(extra := cu.CUlaunchAttribute())
            extra.id, extra.value.cooperative = _LAUNCH.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        if step.cluster > 1:
            extras.append(extra := cu.CUlaunchAttribute())
            extra.id, dims = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, extra.value.clusterDim
            dims.x, dims.y, dims.z = step.cluster, 1, 1
        config.attrs, config.numAttrs = extras, len(extras)
        return lambda: cu.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0)
