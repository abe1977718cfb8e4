"""Plugins for a process that builds or loads plans: ours, and the user's own libraries."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import subprocess
from collections.abc import Iterable
from typing import Any

from trtbuild.errors import MachineError
from trtbuild.files import PathLike
from trtbuild.options.builder import check_libraries
from trtbuild.plugins.native.library import PLUGIN, is_native


def find_library(name: str) -> str:
    """Look for a bare name where dlopen does. Anything else is returned as it is."""
    if os.sep in name or os.path.isfile(name):
        return name
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    paths = [os.path.join(folder, name) for folder in folders]
    with contextlib.suppress(OSError):
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
        paths += re.findall(rf"(?m)^\t{re.escape(name)} \(.*=> (.+)$", listing)
    return next(filter(os.path.isfile, [*paths, f"/lib/{name}", f"/usr/lib/{name}"]), name)


def load_libraries(trt: Any, paths: Iterable[PathLike]) -> None:
    for path in paths:
        check_libraries([path])
        _load(trt, os.path.realpath(path))


@functools.cache
def _load(trt: Any, path: str) -> object:
    """Load a library. Older ones register their plugins then; newer ones list them if asked."""
    hint = f"build it against {trt.__name__} {trt.__version__}, and check it with ldd"
    try:
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise MachineError(
            f"cannot load the plugin library {path}", str(error), hint=hint
        ) from error
    # Ours has registered itself, or found another copy of itself there.
    if is_native(path) and any(c.name == PLUGIN for c in trt.get_plugin_registry().all_creators):
        return library
    lists_plugins = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if lists_plugins and not trt.get_plugin_registry().load_library(path):
        raise MachineError(f"TensorRT refuses the plugin library {path}", hint=hint)
    return library
