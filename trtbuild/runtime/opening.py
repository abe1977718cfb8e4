"""Open an engine on the GPU, or an ONNX file on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtbuild.files import PathLike
from trtbuild.runtime.session import Session, is_onnx


def open_session(path: Path, record: PathLike | None = None, **options: Any) -> Session:
    """Return a session, importing only what it needs. The options are `GpuSession`'s."""
    if is_onnx(path):
        from trtbuild.runtime.cpu_session import CpuSession

        return CpuSession(path, record=record)
    from trtbuild.runtime.gpu_session import GpuSession

    return GpuSession(path, record=record, **options)
