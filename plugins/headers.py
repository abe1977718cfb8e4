"""Where the headers are that a kernel needs beyond our own."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path

from trtbuild.errors import MachineError


@functools.cache
def cutlass() -> tuple[Path, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    package = importlib.util.find_spec("cutlass_library")
    own = [
        Path(f, "source", "include") for f in (package and package.submodule_search_locations) or ()
    ]
    cuda = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if not own or not own[0].is_dir() or None in cuda:
        raise MachineError(
            "this convolution needs the headers of CUTLASS and CUDA, which are not installed",
            hint="pip install 'trtbuild[cutlass]'",
        )
    folders = own[0], Path(cuda[1]), Path(cuda[1]).parent, Path(cuda[0])
    # CUDA 12's wheels keep crt/ with nvcc.
    nvcc = None if Path(cuda[0], "crt").is_dir() else find_nvidia_header_directory("nvcc")
    return (*folders, Path(nvcc)) if nvcc else folders


def has_cutlass() -> bool:
    try:
        return bool(cutlass())
    except MachineError:
        return False


@functools.cache
def version(folder: Path) -> bytes:
    return (folder / "cutlass" / "version.h").read_bytes()
