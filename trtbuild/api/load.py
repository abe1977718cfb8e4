"""Open an engine, or an ONNX model, as a session."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtbuild import ownership
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.limits import MAX_GROWTH
from trtbuild.progress import Progress, silent
from trtbuild.runtime.opening import open_session
from trtbuild.runtime.session import Session, Specialization, is_onnx


def load(
    path: PathLike,
    *,
    device: int | None = None,
    stream: int | None = None,
    graphs: int = 16,
    specialization: Specialization | None = None,
    plugin_libraries: Sequence[PathLike] = (),
    record: PathLike | None = None,
    rebuild: bool = False,
    max_growth: float = MAX_GROWTH,
    progress: Progress = silent,
) -> Session:
    """Open an engine on the GPU, or an .onnx file on the CPU. See `GpuSession` for more options.

    Args:
        record: A range file to which the shapes of the calls are added, refused ones included.
        rebuild: Rebuild the engine when a call is outside its profiles, and then answer it.
        max_growth: How many times the elements of its first max shapes it may grow to take.
    """
    path = Path(path)
    if record is not None:
        from trtbuild.api.inputs import files_read

        ownership.check_outputs([(record, ownership.RANGES)], files_read(path, *plugin_libraries))
    if rebuild and is_onnx(path):
        raise InputError(f"{path} is a model, not an engine", hint="leave --rebuild out")
    start = functools.partial(
        open_session,
        graphs=graphs,
        specialization=specialization,
        plugin_libraries=plugin_libraries,
    )
    session = start(path, device=device, stream=stream, record=record, progress=progress)
    if not rebuild:
        return session
    from trtbuild.api.growing import GrowingSession
    from trtbuild.runtime.gpu_session import GpuSession

    assert isinstance(session, GpuSession)
    again: Any = functools.partial(start, stream=session.stream.handle)
    growing = GrowingSession(path, session, again, max_growth, plugin_libraries)
    growing.edges = session.edges
    return growing
