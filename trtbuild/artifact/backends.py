"""Which TensorRT is installed, what it can do, and which GPUs its engines run on."""

from __future__ import annotations

import importlib
import importlib.util
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.errors import MachineError
from trtbuild.gpu.devices import Gpu
from trtbuild.precisions import FP32, Precision

RTX = "tensorrt-rtx"
TENSORRT = "tensorrt"

RTX_TARGETS = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
_OLDEST = {RTX: (1, 6), TENSORRT: (10, 1)}
_INSTALL = {RTX: "pip install tensorrt-rtx", TENSORRT: "pip install tensorrt"}
_SYSTEMS_OWN = (
    "install the system's TensorRT, python3-libnvinfer from JetPack or NVIDIA's repository, "
    "and make the virtual environment with --system-site-packages"
)


def is_arm() -> bool:
    """Return whether this is a Jetson, a Grace or the like, which has the system's TensorRT."""
    return platform.machine() == "aarch64"


def how_to_install(name: str = RTX) -> str:
    return _SYSTEMS_OWN if is_arm() else _INSTALL[name]


@dataclass(frozen=True)
class Backend:
    name: str
    version: str

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.version}"

    @property
    def is_rtx(self) -> bool:
        return self.name == RTX

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:4]))

    @property
    def has_plugins(self) -> bool:
        return self.release >= ((1, 7) if self.is_rtx else (10, 2))

    def module(self) -> Any:
        try:
            return importlib.import_module(self.name.replace("-", "_"))
        except (ImportError, OSError) as error:
            raise MachineError(
                f"{self} is installed but does not load",
                str(error),
                hint=f"install it again: {_INSTALL[self.name]} --force-reinstall",
            ) from error


def installed(name: str) -> Backend | None:
    """Return an installed back end, from its metadata if it can: importing it is slow."""
    from importlib import metadata

    module = name.replace("-", "_")
    if importlib.util.find_spec(module) is None:
        return None
    for suffix in ("-cu13", "-cu12", ""):
        try:
            return Backend(name, metadata.version(name + suffix))
        except metadata.PackageNotFoundError:
            continue
    return Backend(name, Backend(name, "").module().__version__)


def choose(wanted: str, gpu: Gpu | None) -> Backend:
    """Return the back end. `auto` prefers TensorRT, which unlike TensorRT-RTX needs a GPU."""
    if wanted == "auto":
        is_usual = installed(TENSORRT) or (is_arm() and not installed(RTX))
        wanted = TENSORRT if is_usual and (gpu or not installed(RTX)) else RTX
    name = TENSORRT if wanted == TENSORRT else RTX
    backend = installed(name)
    if backend is None:
        raise MachineError(f"{name} is not installed", hint=how_to_install(name))
    if backend.release < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise MachineError(
            f"{backend} is too old: trtbuild needs {oldest} or later",
            hint="upgrade the system's TensorRT" if is_arm() else f"{_INSTALL[name]} --upgrade",
        )
    if gpu is None and not backend.is_rtx:
        raise MachineError(
            f"{backend} cannot build without a GPU",
            hint="build on the GPU that will run it"
            + ("" if is_arm() else f", or {_INSTALL[RTX]} and use --backend rtx"),
        )
    return backend


def gpu_conflict(
    backend: Backend,
    targets: Sequence[str],
    gpu: Gpu,
    compatibility: str | None = None,
    precision: Precision = FP32,
) -> MachineError | None:
    """Return why an engine cannot run on `gpu`, in the words that every command uses."""
    message = f"an engine from {backend} cannot run on {gpu}"
    if gpu.capability < (7, 5) and (backend.is_rtx or backend.release >= (10, 5)):
        return MachineError(message, "it needs sm75 or later", hint="use a newer GPU")
    if backend.is_rtx and gpu.capability == (9, 0) and backend.release >= (1, 7):
        return MachineError(
            message,
            "TensorRT-RTX 1.7 and later refuse compute capability 9.0",
            hint=f"{_INSTALL[TENSORRT]}, and build on this GPU with --backend tensorrt",
        )
    if gpu.capability < precision.capability:
        why = f"{precision.name.upper()} needs {precision.oldest} or later"
        return MachineError(message, why, hint="build it with --precision int8")
    if gpu.target in targets:
        return None
    if not targets or compatibility == "ampere-plus":
        if gpu.capability >= (8, 0):
            return None
        targets = ["sm80 and later"]
    can_target = backend.is_rtx and gpu.target in RTX_TARGETS
    return MachineError(
        message,
        f"it is built for {', '.join(targets)}",
        hint=f"build it with --target {gpu.target}" if can_target else "build it on this GPU",
    )


def loader_for(built_with: Backend, version_compatible: bool) -> Backend:
    """Return the installed back end that can load an engine."""
    hint = f"pip install {built_with.name}=={built_with.version}, or build the engine again"
    here = installed(built_with.name)
    if here is None:
        raise MachineError(f"the engine needs {built_with}, which is not installed", hint=hint)
    majors = built_with.release[0], here.release[0]
    newer = here.release >= built_with.release and (majors[0] == majors[1] or majors == (10, 11))
    if here.release != built_with.release and not (version_compatible and newer):
        raise MachineError(f"the engine was built with {built_with}, and this is {here}", hint=hint)
    return here
