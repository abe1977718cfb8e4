"""Load an operator's kernels into the current CUDA context, and put them on a stream."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.gpu.driver import check, cu
from trtbuild.plugins.arguments import Address, argument
from trtbuild.plugins.compiler import Program, cubin
from trtbuild.plugins.spec import Operator, Tensor, scratch_offsets


class _Module:
    def __init__(self, program: Program) -> None:
        device, kinds = check(cu.cuCtxGetDevice()), cu.CUdevice_attribute
        major, minor, self.processors = (
            check(cu.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        self.architecture = major * 10 + minor
        module = check(cu.cuModuleLoadData(cubin(program, self.architecture)))
        count = check(cu.cuModuleGetFunctionCount(module))
        self.functions = {}
        for function in check(cu.cuModuleEnumerateFunctions(count, module)):
            check(cu.cuFuncLoad(function))  # Or the first launch would load it, and may wait.
            self.functions[check(cu.cuFuncGetName(function)).decode()] = function


@functools.cache
def _module(program: Program, context: int) -> _Module:
    return _Module(program)


@dataclass(frozen=True)
class Launcher:
    """All that an operator may do to the GPU."""

    _module: _Module
    _stream: int

    @property
    def processors(self) -> int:
        return int(self._module.processors)

    def __call__(
        self, kernel: str, blocks: int | Sequence[int], threads: int, *arguments: Any
    ) -> None:
        """Arguments are tensors, scratch buffers, None, ints, floats or ctypes objects."""
        grid = (*([blocks] if isinstance(blocks, int) else blocks), 1, 1)[:3]
        if 0 in grid:
            return
        values = [*map(argument, arguments)]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function, address = self._module.functions[kernel], ctypes.addressof(table)
        check(cu.cuLaunchKernel(function, *grid, threads, 1, 1, 0, self._stream, address, 0))

    def zero(self, pointer: int, size: int) -> None:
        if size:
            check(cu.cuMemsetD8Async(pointer, 0, size, self._stream))


class Kernel:
    """An operator ready for one set of shapes. Making it may compile; calling it never does."""

    def __init__(
        self, operator: Operator, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self._operator, self._inputs, self._outputs = operator, inputs, outputs
        context = check(cu.cuCtxGetId(check(cu.cuCtxGetCurrent())))
        self._module = _module(operator.program(inputs, outputs), int(context))
        *self._offsets, self.workspace = scratch_offsets(operator.workspace(inputs, outputs))

    def __call__(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        """Takes raw pointers, with at least `self.workspace` bytes at `workspace`."""
        aligned = not any(pointer % 16 for pointer in (*inputs, *outputs, workspace))
        self._operator.require(aligned, "its tensors aligned to 16 bytes")
        self._operator.launch(
            Launcher(self._module, stream),
            [Tensor(t.shape, t.dtype, at) for t, at in zip(self._inputs, inputs, strict=True)],
            [Tensor(t.shape, t.dtype, at) for t, at in zip(self._outputs, outputs, strict=True)],
            [Address(workspace + offset) for offset in self._offsets],
        )
