"""The builder's settings, and which back end has which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trtbuild.artifact.backends import RTX_TARGETS, Backend
from trtbuild.backend.libraries import check_libraries
from trtbuild.errors import InputError, MachineError


@dataclass(frozen=True)
class BuilderSettings:
    workspace: int | None = None
    """Bytes of scratch memory that a layer may use."""
    optimization_level: int | None = None
    timing_cache: str | None = None
    targets: tuple[str, ...] = ()
    """GPU architectures, such as sm89. By default TensorRT-RTX builds for sm80 and later."""
    version_compatible: bool = False
    hardware_compatibility: Literal["ampere-plus", "same-compute-capability"] | None = None
    tf32: bool = True
    plugin_libraries: tuple[str, ...] = ()
    """Shared libraries that hold the user's own TensorRT plugins."""

    def check(self, backend: Backend) -> None:
        """Refuse what the back end would ignore."""
        check_libraries(self.plugin_libraries)
        if self.workspace is not None and self.workspace < 0:
            raise InputError("--workspace is negative", hint="give a size such as 2GiB")
        if self.optimization_level not in (None, *range(6)):
            raise InputError("--optimization-level is out of range", hint="give 0 to 5")
        lacking: dict[str, tuple[object, str]]
        if backend.is_rtx:
            lacking = {
                "--timing-cache": (self.timing_cache, "it times nothing while building"),
                "--hardware-compatibility": (self.hardware_compatibility, "use --target instead"),
                "--version-compatible": (self.version_compatible, "build once for each version"),
            }
        else:
            same = self.hardware_compatibility == "same-compute-capability"
            lacking = {
                "--target": (
                    self.targets,
                    "it builds for the GPU present; see --hardware-compatibility",
                ),
                "--hardware-compatibility same-compute-capability": (
                    same and backend.release < (10, 9),
                    "that needs TensorRT 10.9",
                ),
            }
        for flag, (given, advice) in lacking.items():
            if given:
                raise MachineError(f"{backend} has no {flag}", hint=f"leave it out: {advice}")
        for target in self.targets:
            if target not in RTX_TARGETS:
                raise InputError(
                    f"{backend} has no --target {target}",
                    hint=f"choose from {', '.join(RTX_TARGETS)}; for others use --backend tensorrt",
                )
