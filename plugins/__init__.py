"""The operators that trtbuild brings, each in a folder of its own."""

from __future__ import annotations

import pkgutil
from typing import Any

_FOLDERS = (found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
FUSIONS = tuple(name for name in _FOLDERS if name != "native")
"""The families of operators, which `--plugins` chooses from. Each is a folder."""


def register(tensorrt: Any = None) -> None:
    """Let TensorRT load plans that hold these operators. Calling it again does nothing.

    Args:
        tensorrt: The `tensorrt` or `tensorrt_rtx` module. By default, those already imported, or
            else the one that is installed.
    """
    from trtbuild.plugins.adapter import register_with, tensorrt_modules

    for module in [tensorrt] if tensorrt else tensorrt_modules():
        register_with(module)
