"""Which back ends and GPUs on this machine work together."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from importlib import metadata

from trtbuild.artifact.backends import (
    RTX,
    RTX_TARGETS,
    TENSORRT,
    Backend,
    choose,
    gpu_conflict,
    how_to_install,
    installed,
)
from trtbuild.errors import MachineError
from trtbuild.gpu.devices import Gpu, survey

_PACKAGES = ("onnx", "onnxruntime", "cuda-bindings")


@dataclass(frozen=True)
class Finding:
    ok: bool
    text: str


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    gpus: list[Gpu]
    findings: list[Finding]
    can_build: bool
    can_run: bool


def diagnose() -> Diagnosis:
    machine = survey()
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    if machine.cuda:
        versions["driver's CUDA"] = "{}.{}".format(*machine.cuda)
    findings = []
    if not machine.gpus:
        findings.append(Finding(False, f"engines cannot run here: {machine.problem}"))
    can_build = can_run = False
    for name in (RTX, TENSORRT):
        backend = installed(name)
        versions[name] = backend.version if backend else "not installed"
        if backend is None:
            continue
        try:
            choose(name, machine.gpus[0] if machine.gpus else None).module()
        except MachineError as error:
            findings.append(Finding(False, str(error)))
            continue
        can_build = True
        findings.append(Finding(True, f"{backend} can build engines here"))
        pairs = [_pair(backend, gpu, machine.cuda) for gpu in machine.gpus]
        can_run |= any(pair.ok for pair in pairs)
        findings += pairs
    if not installed(RTX) and not installed(TENSORRT):
        findings.append(Finding(False, f"no TensorRT is installed\nhint: {how_to_install()}"))
    findings += _cuda_findings(versions, machine.cuda)
    can_run &= not cuda_conflicts({"cuda-bindings": versions["cuda-bindings"]}, machine.cuda)
    return Diagnosis(versions, list(machine.gpus), findings, can_build, can_run)


def _cuda_findings(versions: dict[str, str], driver: tuple[int, int] | None) -> list[Finding]:
    """Note NVRTC's version, and return what keeps our kernels from compiling or loading."""
    from trtbuild.plugins.compiler import nvrtc_version

    try:
        versions["NVRTC"] = "{}.{}".format(*nvrtc_version())
    except MachineError as error:
        return [Finding(False, str(error))]
    return cuda_conflicts({name: versions[name] for name in ("cuda-bindings", "NVRTC")}, driver)


def cuda_conflicts(versions: dict[str, str], driver: tuple[int, int] | None) -> list[Finding]:
    """Return a finding for each part that is from a later major version than the driver."""
    return [
        Finding(
            False,
            f"{name} {version} needs a driver for CUDA {major}, and this one is for {driver[0]}\n"
            "hint: update the driver, or install trtbuild with the extra cu12",
        )
        for name, version in versions.items()
        if driver and (major := version.partition(".")[0]).isdecimal() and int(major) > driver[0]
    ]


def _pair(backend: Backend, gpu: Gpu, cuda: tuple[int, int] | None) -> Finding:
    if conflict := gpu_conflict(backend, (gpu.target,), gpu):
        return Finding(False, str(conflict))
    if cuda and cuda < (13, 0) and _version(f"{backend.name}-cu13") == backend.version:
        return Finding(
            False,
            f"{backend} is installed for CUDA 13, which this driver does not support\n"
            f"hint: update the driver to 580 or later; or pip uninstall {backend.name} "
            f"{backend.name}-cu13{{,-libs,-bindings}}, and pip install {backend.name}-cu12",
        )
    text = f"engines from {backend} can run on {gpu}"
    if backend.is_rtx and gpu.target not in RTX_TARGETS:
        text += ", though NVIDIA does not list this GPU for it: verify them"
    elif backend.is_rtx and gpu.capability < (8, 0):
        text += f", if built with --target {gpu.target}"
    return Finding(True, text)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
