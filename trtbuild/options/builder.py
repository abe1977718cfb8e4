"""The builder's settings, and which back end has which."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trtbuild import flags
from trtbuild.artifact.backends import RTX, RTX_TARGETS, TENSORRT, Backend
from trtbuild.errors import InputError, MachineError
from trtbuild.files import PathLike
from trtbuild.gpu.devices import Gpu
from trtbuild.plugins.native.library import is_native
from trtbuild.shapes.syntax import parse_size

builder = flags.section("Builder")
_TARGETS = RTX, "it builds for the GPU present; see --hardware-compatibility"


@dataclass(frozen=True)
class BuilderSettings:
    """The options that go to TensorRT's builder."""

    workspace: int | None = builder(
        None, "Scratch memory for a layer, such as 2GiB; bytes in Python.", read=parse_size,
        metavar="SIZE", limits=(0, math.inf),
    )  # fmt: skip
    optimization_level: int | None = builder(None, "TensorRT's default is 3.", int, limits=(0, 5))
    timing_cache: str | None = builder(
        None, "Reuse and extend this file.", path="shared", recorded=None,
        only=(TENSORRT, "it times nothing while building"),
    )  # fmt: skip
    targets: tuple[str, ...] = builder(
        (), "GPUs to build for, such as sm86,sm89; by default sm80 and later.", name="target",
        metavar="SM", repeats=True, read=flags.words, only=_TARGETS,
    )  # fmt: skip
    version_compatible: bool = builder(
        False, "Load in later versions too.", bool, recorded="always",
        only=(TENSORRT, "build once for each version"),
    )  # fmt: skip
    hardware_compatibility: str | None = builder(
        None, "Run on other GPUs too.", choices=("ampere-plus", "same-compute-capability"),
        only=(TENSORRT, "use --target instead"),
    )  # fmt: skip
    tf32: bool = builder(True, "Let FP32 products use TF32.", bool, recorded="always")
    plugin_libraries: tuple[str, ...] = builder(
        (), "Load TensorRT plugins: your own, or ours from `plugins compile`.",
        name="plugin-library", repeats=True, path="input",
    )  # fmt: skip
    embed_plugins: bool = builder(False, "Put those libraries inside the plan.", bool)

    def native_library(self) -> str | None:
        """Return the library from `trtbuild plugins compile`, if it is among the plugins."""
        return next(filter(is_native, self.plugin_libraries), None)

    def check_bundle(self) -> None:
        """Refuse what only a plan can use."""
        if self.embed_plugins or self.native_library():
            what = "--embed-plugins" if self.embed_plugins else f"{self.native_library()}"
            raise InputError(
                f"{what} is for a plan, and a bundle runs only in trtbuild",
                hint="leave it out, or end the output's name in .engine",
            )

    def check(self, backend: Backend) -> None:
        """Refuse what the back end would ignore."""
        check_libraries(self.plugin_libraries)
        flags.check(self)
        if self.embed_plugins and not self.plugin_libraries:
            raise InputError(
                "--embed-plugins has no library to embed",
                hint="make one with `trtbuild plugins compile`, and give it with --plugin-library",
            )
        if (native := self.native_library()) and not backend.has_plugins:
            raise MachineError(
                f"{backend} has no plugins, so it cannot use {native}",
                hint="upgrade it, or leave that library out",
            )
        for name, flag in flags.of(BuilderSettings).items():
            if flag.only and flag.only[0] != backend.name and getattr(self, name):
                hint = f"leave it out: {flag.only[1]}"
                raise MachineError(f"{backend} has no --{flag.name}", hint=hint)
        if self.hardware_compatibility == "same-compute-capability" and backend.release < (10, 9):
            raise MachineError(
                f"{backend} has no --hardware-compatibility same-compute-capability",
                hint="leave it out: that needs TensorRT 10.9",
            )
        for target in self.targets:
            if target not in RTX_TARGETS:
                raise InputError(
                    f"{backend} has no --target {target}",
                    hint=f"choose from {', '.join(RTX_TARGETS)}; for others use --backend tensorrt",
                )


def check_libraries(paths: Iterable[PathLike]) -> None:
    for path in paths:
        if not Path(path).is_file():
            raise InputError(f"no such plugin library: {path}", hint="check --plugin-library")


def targets(backend: Backend, options: BuilderSettings, gpu: Gpu | None) -> tuple[str, ...]:
    return tuple(options.targets) if backend.is_rtx or gpu is None else (gpu.target,)
