"""CUDA source to a cubin with NVRTC, which needs no GPU, through a cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.errors import MachineError, TrtbuildError
from trtbuild.files import cache_folder, locked, read_sealed, write_sealed
from trtbuild.plugins import headers
from trtbuild.plugins.sources import cuda_sources

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
HOPPER_SHARED_BYTES = 227 << 10
C_TYPES = {
    "float32": "float", "float16": "Half", "bfloat16": "BFloat", "int64": "long long",
    "int32": "int", "int8": "signed char", "uint8": "unsigned char", "bool": "bool",
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    architecture: int
    """As in sm_90."""
    processors: int


@dataclass(frozen=True)
class Program:
    source: str
    """A .cu file, relative to this folder."""
    preamble: str = ""
    options: tuple[str, ...] = ()
    oldest: int = 75
    """The first architecture that it compiles for."""
    headers: str = ""
    """`cutlass`, if it includes that."""
    settings: tuple[tuple[str, int], ...] = field(default=(), compare=False, repr=False)
    """What its launcher reads as `constants`. Programs that differ only here share their code."""

    @classmethod
    def of(
        cls, source: str, *options: str, oldest: int = 75, headers: str = "", **names: Any
    ) -> Program:
        """Return a program whose source sees numbers as constants, and dtypes as types."""
        lines = [
            f"using {name} = {C_TYPES[value.name]};"
            if isinstance(value, np.dtype)
            else f"constexpr int {name} = {int(value)};"
            for name, value in names.items()
        ]
        numbers = {name: int(x) for name, x in names.items() if not isinstance(x, np.dtype)}
        return cls(source, "\n".join(lines), options, oldest, headers, tuple(numbers.items()))

    def launched(self, **settings: int) -> Program:
        return replace(self, settings=tuple((self.constants | settings).items()))

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        return dict(self.settings)


_made: set[tuple[Program, int]] = set()


def _nvrtc(function: str, *arguments: Any) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, RuntimeError) as error:
        raise MachineError(
            "NVRTC, which compiles trtbuild's kernels, does not load",
            str(error).splitlines()[0],
            hint="pip install 'cuda-toolkit[nvrtc]', in the major version of cuda-bindings",
        ) from error
    if status and function != "nvrtcCompileProgram":
        raise MachineError(f"NVRTC failed with {status.name}", hint="install it again")
    return results or status


@functools.cache
def sources_digest(folder: str) -> str:
    """Return the digest of an operator's CUDA files, what they include, and shared headers."""
    digest = hashlib.sha256()
    for path in cuda_sources(FOLDER, folder):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def nvrtc_version() -> tuple[int, ...]:
    return tuple(_nvrtc("nvrtcVersion"))


def architectures_known() -> list[int]:
    return list(*_nvrtc("nvrtcGetSupportedArchs"))


@functools.cache
def cubin(program: Program, architecture: int) -> bytes:
    """Return a program's cubin, which processes that want the same one compile once."""
    code = _cached(program, architecture, for_plan=False)
    _made.add((program, architecture))
    return code


def is_cached(program: Program, architecture: int) -> bool:
    """Return whether `cubin` has it, in memory or on disk."""
    with contextlib.suppress(MachineError):  # Compiling will say what is missing.
        return (program, architecture) in _made or os.path.isfile(_path(program, architecture))
    return False


@functools.cache
def cubin_and_ptx(program: Program, architecture: int) -> tuple[bytes, bytes]:
    """Return the code to put into a plan. It is without line numbers, to be smaller."""
    code, _, ptx = _cached(program, architecture, for_plan=True).rpartition(b"\0")
    return code, ptx


def _path(program: Program, architecture: int, for_plan: bool = False) -> Path:
    key = program, sources_digest(str(Path(program.source).parent)), _nvrtc("nvrtcVersion")
    borrowed = headers.version(headers.cutlass()[0]) if program.headers else b""
    name = hashlib.sha256(repr(key).encode() + borrowed + b"plan" * for_plan).hexdigest()[:32]
    return cache_folder("kernels", f"{Path(program.source).stem}-{name}-sm{architecture}.cubin")


def _cached(program: Program, architecture: int, *, for_plan: bool) -> bytes:
    if architecture < program.oldest:
        raise MachineError(
            f"{program.source} needs sm{program.oldest} or later, and this GPU is sm{architecture}",
            hint="build the engine again, leaving that operator out of --plugins",
        )
    path = _path(program, architecture, for_plan)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(TrtbuildError):  # Saving will say that the folder is unusable.
            stack.enter_context(locked(path))
        if not (code := read_sealed(path)):
            code = _compile(program, architecture, for_plan)
            write_sealed(path, code)
    return code


def _compile(program: Program, architecture: int, for_plan: bool) -> bytes:
    """Return the cubin, and `for_plan` a NUL and the PTX after it."""
    source = FOLDER / program.source
    target = f"sm_{architecture}{'a' if architecture == 90 else ''}"
    options = [
        f"-arch={target}",
        "-std=c++17",
        *([] if for_plan else ["-lineinfo"]),
        "-diag-suppress=177",
        f"-I{FOLDER}",
        f"-I{source.parent}",
    ]
    options += [f"-I{folder}" for folder in (headers.cutlass() if program.headers else ())]
    encoded = [option.encode() for option in (*options, *program.options)]
    preamble = f'#include "common.cuh"\n{program.preamble}\n#line 1\n'.encode()
    (handle,) = _nvrtc(
        "nvrtcCreateProgram", preamble + source.read_bytes(), bytes(source), 0, [], []
    )
    try:
        failed = _nvrtc("nvrtcCompileProgram", handle, len(encoded), encoded)
        messages = bytes(*_nvrtc("nvrtcGetProgramLogSize", handle))
        _nvrtc("nvrtcGetProgramLog", handle, messages)
        text = messages.decode(errors="replace").strip("\0\n")
        if failed:
            raise MachineError(
                f"NVRTC cannot compile {program.source} for {target}",
                text[:2000],
                hint="a GPU newer than NVRTC needs a newer `cuda-toolkit[nvrtc]`",
            )
        if text:
            log.debug("NVRTC: %s", text)
        code = bytes(*_nvrtc("nvrtcGetCUBINSize", handle))
        _nvrtc("nvrtcGetCUBIN", handle, code)
        if for_plan:
            ptx = bytes(*_nvrtc("nvrtcGetPTXSize", handle))
            _nvrtc("nvrtcGetPTX", handle, ptx)
            code += b"\0" + ptx.rstrip(b"\0")
        return code
    finally:
        _nvrtc("nvrtcDestroyProgram", handle)
