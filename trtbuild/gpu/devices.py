"""Which GPUs this machine has. It asks the driver directly, so that asking costs no imports."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass

from trtbuild.errors import InputError, MachineError

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]

    @property
    def target(self) -> str:
        return "sm{}{}".format(*self.capability)

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver supports."""
    problem: str = ""
    """Why there are no GPUs."""


@functools.cache
def survey() -> Machine:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Machine(problem="no NVIDIA driver is installed")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    cuda = version // 1000, version % 1000 // 10
    if status := driver.cuInit(0):
        return Machine((), cuda, f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    gpus = []
    for index in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        gpus.append(Gpu(index, name.value.decode(), (major, minor)))
    return Machine(tuple(gpus), cuda, "" if gpus else "the NVIDIA driver finds no GPU")


def find_gpu(index: int = 0) -> Gpu | None:
    gpus = survey().gpus
    if gpus and not 0 <= index < len(gpus):
        raise InputError(
            f"there is no GPU {index}", *(f"{g.index}: {g}" for g in gpus), hint="change --device"
        )
    return gpus[index] if gpus else None


def require_gpu(index: int = 0) -> Gpu:
    if gpu := find_gpu(index):
        return gpu
    raise MachineError(
        "running an engine needs an NVIDIA GPU",
        survey().problem,
        hint="to check the graph on the CPU, build with --save-onnx and run that file",
    )
