"""Compile the C++ library from the sources beside this file, and tell it from other libraries."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from trtbuild.errors import InputError, MachineError
from trtbuild.files import PathLike, check_writable, mapped_bytes, os_error, replacing

SOURCES = Path(__file__).parent / "src"
CORE = ("description.cpp", "core.cpp")
SHIM = ("registration.cpp",)
PLUGIN, NAMESPACE, FIELD = "TrtbuildNative", "trtbuild", "description"
"""The one creator's name and namespace, and the field that it reads."""

_MARK = b"trtbuild native plugins, format "
_HEADER = "NvInferRuntime.h"
_OLDEST = 10, 2
_ROOTS = ("TENSORRT_ROOT", "TRT_ROOT", "TENSORRT_DIR", "CONDA_PREFIX")
_GET_HEADERS = (
    "install libnvinfer-headers-dev from NVIDIA's repository, or give --include the include/ "
    "folder of TensorRT's archive or of github.com/NVIDIA/TensorRT"
)


def is_native(path: PathLike) -> bool:
    """Return whether a library is ours, without running any of it."""
    try:
        if not Path(path).is_file() or not os.path.getsize(path):
            return False
        with mapped_bytes(Path(path)) as data:
            return bool(data[:4] == b"\x7fELF" and data.find(_MARK) >= 0)
    except OSError as error:
        raise os_error(f"read {path}", error) from error


def _usual_places() -> list[Path]:
    roots = [Path(root) for name in _ROOTS if (root := os.environ.get(name))]
    searched = (os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    # An unpacked archive is known by its lib/ folder.
    libraries = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    unpacked = (Path(top).glob("[Tt]ensor[Rr][Tt]*") for top in ("/usr/local", "/opt"))
    return [
        *(root / "include" for root in roots),
        *(Path(folder) for paths in searched for folder in paths.split(os.pathsep) if folder),
        *(Path(folder).parent / "include" for folder in libraries),
        Path(f"/usr/include/{platform.machine()}-linux-gnu"),
        *map(Path, ("/usr/include", "/usr/local/include", "/usr/local/cuda/include")),
        *(root / "include" for found in unpacked for root in sorted(found, reverse=True)),
    ]


def find_headers(include: PathLike | None = None) -> Path:
    """Return the folder of TensorRT's headers: `include`, or else the first usual place."""
    places = _usual_places() if include is None else [Path(include), Path(include, "include")]
    folder = next((place for place in places if (place / _HEADER).is_file()), None)
    if folder is None and include is not None:
        raise InputError(f"{include} does not hold TensorRT's {_HEADER}", hint=_GET_HEADERS)
    if folder is None:
        raise MachineError(
            "TensorRT's headers are not installed; its Python packages leave them out",
            f"looked in {', '.join(map(str, dict.fromkeys(places)))}",
            hint=_GET_HEADERS,
        )
    if (release := _release(folder)) and release < _OLDEST:
        raise MachineError(
            "the headers in {} are TensorRT {}.{}'s".format(folder, *release),
            "plugins need {}.{} or later".format(*_OLDEST),
            hint=_GET_HEADERS,
        )
    return folder


def _release(folder: Path) -> tuple[int, ...]:
    """Return the version of headers that spell it out, as all those that are too old do."""
    file = folder / "NvInferVersion.h"
    text = file.read_text(errors="replace") if file.is_file() else ""
    return tuple(map(int, re.findall(r"#define NV_TENSORRT_M(?:AJ|IN)OR (\d+)", text)))


def _compiler() -> list[str]:
    try:
        given = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise InputError(f"cannot read CXX: {error}", hint="check its quotes") from error
    for command in [given] if given else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    raise MachineError(
        f"the compiler {given[0]}, which CXX names, is missing" if given else "no C++ compiler",
        hint="install g++ or clang++, or set CXX to one that knows C++17",
    )


def run_compiler(sources: Iterable[PathLike], output: Path, flags: Sequence[str]) -> None:
    """Compile sources as one unit, which takes a third of the time that several would."""
    command = [*_compiler(), "-std=c++17", "-O2", "-Wall", "-Wextra", f"-I{SOURCES}", *flags]
    command += ["-x", "c++", "-", "-o", str(output.absolute()), "-ldl", "-pthread"]
    unit = "".join(f"#include <{source}>\n" for source in sources)
    done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        raise MachineError(
            f"{command[0]} cannot compile the plugin library",
            *([line for line in lines if "error" in line] or lines)[:8],
            hint="it needs C++17, and whole headers of TensorRT 10.2 or later; CXX names another",
        )


def compile_library(
    output: PathLike,
    include: PathLike | None = None,
    *,
    flags: Sequence[str] = (),
    core_only: bool = False,
) -> Path | None:
    """Write the shared library, and return the folder of the headers that it was compiled with.

    Args:
        include: The folder of TensorRT's headers. By default it is looked for.
        flags: Further flags for the compiler.
        core_only: Leave out the plugin, and so need no headers. TensorRT cannot load the result.
    """
    output = Path(output)
    check_writable(output)
    if output.exists() and ".so" not in output.suffixes and not is_native(output):
        raise InputError(
            f"{output} is not a library by its name, and one would overwrite it",
            hint="name another file, such as libtrtbuild_plugins.so",
        )
    headers = None if core_only else find_headers(include)
    own = ["-shared", "-fPIC", "-s", "-Xlinker", f"--version-script={SOURCES / 'exports.map'}"]
    if headers:
        own += ["-isystem", str(SOURCES / "cuda"), "-isystem", str(headers.absolute())]
    with replacing(output) as (staged,):
        run_compiler(CORE if core_only else CORE + SHIM, staged, [*own, *flags])
    return headers
