"""Load an operator's kernels into the current CUDA context, and put them on a stream."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.gpu.driver import check, cu
from trtbuild.plugins import tensor_maps
from trtbuild.plugins.arguments import Address, argument
from trtbuild.plugins.compiler import Device, Program, cubin
from trtbuild.plugins.spec import Operator, Tensor, scratch_offsets

_LAUNCH = cu.CUlaunchAttributeID
_OF = cu.CUfunction_attribute
_MOST_SHARED = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN


def current_device() -> Device:
    device, kinds = check(cu.cuCtxGetDevice()), cu.CUdevice_attribute
    major, minor, processors = (
        check(cu.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    return Device(major * 10 + minor, processors)


class _Module:
    def __init__(self, program: Program) -> None:
        self.device = current_device()
        module = check(cu.cuModuleLoadData(cubin(program, self.device.architecture)))
        count = check(cu.cuModuleGetFunctionCount(module))
        self.functions = {}
        for function in check(cu.cuModuleEnumerateFunctions(count, module)):
            check(cu.cuFuncLoad(function))  # Or the first launch would load it, and may wait.
            static = check(cu.cuFuncGetAttribute(_OF.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            most = check(cu.cuDeviceGetAttribute(_MOST_SHARED, check(cu.cuCtxGetDevice())))
            dynamic = _OF.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, dynamic, most - static))
            self.functions[check(cu.cuFuncGetName(function)).decode()] = function


@functools.cache
def _module(program: Program, context: int) -> _Module:
    return _Module(program)


@dataclass(frozen=True)
class Launcher:
    """All that an operator may do to the GPU."""

    _module: _Module
    _stream: int
    program: Program

    @property
    def processors(self) -> int:
        return self._module.device.processors

    def __call__(
        self,
        kernel: str,
        blocks: int | Sequence[int],
        threads: int,
        *arguments: Any,
        shared: int = 0,
        early: bool = False,
        cluster: int = 1,
    ) -> None:
        """Arguments are tensors, scratch buffers, None, ints, floats or ctypes objects.

        Args:
            shared: Bytes of dynamic shared memory.
            early: Start before the kernel ahead has ended; see `await_earlier_kernels`.
            cluster: How many neighbouring blocks can reach each other's shared memory.
        """
        grid = (*([blocks] if isinstance(blocks, int) else blocks), 1, 1)[:3]
        if 0 in grid:
            return
        values, function = [*map(argument, arguments)], self._module.functions[kernel]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config, extras = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared, self._stream
        if early and self._module.device.architecture >= 90:
            extras.append(extra := cu.CUlaunchAttribute())
            extra.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            extra.value.programmaticStreamSerializationAllowed = 1
        if cluster > 1:
            extras.append(extra := cu.CUlaunchAttribute())
            extra.id, dims = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, extra.value.clusterDim
            dims.x, dims.y, dims.z = cluster, 1, 1
        config.attrs, config.numAttrs = extras, len(extras)
        check(cu.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))

    tensor_map = staticmethod(tensor_maps.tiled)
    pixel_map = staticmethod(tensor_maps.windows)

    def zero(self, pointer: int, size: int) -> None:
        if size:
            check(cu.cuMemsetD8Async(pointer, 0, size, self._stream))


class Kernel:
    """An operator ready for one set of shapes. Making it may compile; calling it never does."""

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        program: Program | None = None,
    ) -> None:
        self._operator, self._inputs, self._outputs = operator, inputs, outputs
        context = check(cu.cuCtxGetId(check(cu.cuCtxGetCurrent())))
        program = program or operator.variants(inputs, outputs, current_device())[0]
        self._program, self._module = program, _module(program, int(context))
        *self._offsets, self.workspace = scratch_offsets(operator.workspace(inputs, outputs))

    def __call__(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        """Takes raw pointers, with at least `self.workspace` bytes at `workspace`."""
        aligned = not any(pointer % 16 for pointer in (*inputs, *outputs, workspace))
        self._operator.require(aligned, "its tensors aligned to 16 bytes")
        self._operator.launch(
            Launcher(self._module, stream, self._program),
            [Tensor(t.shape, t.dtype, at) for t, at in zip(self._inputs, inputs, strict=True)],
            [Tensor(t.shape, t.dtype, at) for t, at in zip(self._outputs, outputs, strict=True)],
            [Address(workspace + offset) for offset in self._offsets],
        )
