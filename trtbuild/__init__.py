"""From an ONNX model and real samples to a verified TensorRT engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from trtbuild import moved
from trtbuild.version import __version__ as __version__

if TYPE_CHECKING:
    from trtbuild.api.bench import bench
    from trtbuild.api.build import build
    from trtbuild.api.collect import collect
    from trtbuild.api.covers import covers
    from trtbuild.api.load import load
    from trtbuild.api.verify import Verification, verify
    from trtbuild.artifact.manifest import Manifest
    from trtbuild.calibration.image_options import ImageOptions, Images
    from trtbuild.errors import CheckError, InputError, MachineError, TrtbuildError
    from trtbuild.options.build import BuildOptions
    from trtbuild.project.swap.session import InferenceSession
    from trtbuild.runtime.admission import OutOfRangeError
    from trtbuild.runtime.feedback import Feedback
    from trtbuild.runtime.gpu_session import GpuSession
    from trtbuild.runtime.session import Session
    from trtbuild.shapes.statistics import Collection

# Imported on first use, so that nobody waits for ONNX, TensorRT or CUDA who does not need them.
_HOMES = {
    "api.bench": "bench", "api.build": "build", "api.collect": "collect", "api.covers": "covers",
    "api.load": "load", "api.verify": "Verification verify", "artifact.manifest": "Manifest",
    "calibration.image_options": "ImageOptions Images", "options.build": "BuildOptions",
    "errors": "CheckError InputError MachineError TrtbuildError", "runtime.session": "Session",
    "runtime.feedback": "Feedback", "project.swap.session": "InferenceSession",
    "runtime.admission": "OutOfRangeError", "runtime.gpu_session": "GpuSession",
    "shapes.statistics": "Collection",
}  # fmt: skip
__all__ = [
    "BuildOptions", "CheckError", "Collection", "Feedback", "GpuSession", "ImageOptions",
    "Images", "InferenceSession", "InputError", "MachineError", "Manifest", "OutOfRangeError",
    "Session", "TrtbuildError", "Verification", "bench", "build", "collect", "covers", "load",
    "verify",
]  # fmt: skip

moved.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "plugins":
            return importlib.import_module("trtbuild.plugins")
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"trtbuild.{module}"), name)
        raise AttributeError(f"module 'trtbuild' has no attribute '{name}'")
