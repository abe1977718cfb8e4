"""The compiled library: what it needs, and what real TensorRT registries make of it."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.operators import EXAMPLES
from tests.plugins.native.nodes import FIRSTS, headers, needs_headers, without_code
from trtbuild.artifact.backends import RTX, installed
from trtbuild.errors import MachineError
from trtbuild.files import locked
from trtbuild.plugins.native.library import SOURCES, find_headers, is_native, run_compiler


@needs_headers
def test_it_links_against_nothing_but_the_cpp_runtime(library):
    listing = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    needed = set(re.findall(r"Shared library: \[([\w+]+)", listing))
    assert needed <= {"libstdc++", "libm", "libgcc_s", "libc", "libdl", "libpthread", "ld"}
    assert library.stat().st_size < 256 << 10
    assert is_native(library)


def runtime_library(name):
    if name != "rtx":
        return next((ROOT / "build" / name).glob("*/libnvinfer_lean.so.*"), None)
    if (backend := installed(RTX)) and backend.has_plugins:
        folder = Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent
        return next(folder.glob("libtensorrt_rtx.so.*"))
    return None


@needs_headers
@pytest.mark.parametrize("runtime", ["lean10", "lean11", "rtx"])
def test_every_operator_registers_creates_clones_and_serialises(library, runtime):
    if not (tensorrt := runtime_library(runtime)):
        pytest.skip("no such runtime; `make test` installs them")
    with locked(host := library.with_name("host")):
        if not host.exists():
            folders = [f"-isystem{folder}" for folder in (SOURCES / "cuda", headers())]
            run_compiler([Path(__file__).with_name("host.cpp")], host, ["-O0", *folders])
    for name in FIRSTS:
        Path(name).write_bytes(without_code(name))
    for how in ("dlopen", "getCreators"):
        done = subprocess.run(
            [host, tensorrt, library, how, *FIRSTS], capture_output=True, text=True
        )
        assert done.returncode == 0, (how, done.stderr)
        assert done.stdout.split() == [EXAMPLES[name][0].name() for name in FIRSTS]
        assert "trtbuild: the launch description is damaged" in done.stderr
        assert "has format 9" in done.stderr


def test_the_drivers_declarations_are_cudas():
    """The assertions are static ones, in the source."""
    finder = pytest.importorskip("cuda.pathfinder")
    if not (include := finder.find_nvidia_header_directory("cudart")):
        pytest.skip("needs cuda.h")
    source = Path(__file__).with_name("against_cuda.cpp")
    run_compiler([source], Path("none"), ["-fsyntax-only", "-Werror", "-isystem", include])


def test_headers_are_looked_for(monkeypatch):
    Path("trt/include").mkdir(parents=True)
    Path("trt/include/NvInferRuntime.h").touch()
    assert find_headers("trt") == Path("trt/include")
    monkeypatch.setenv("TENSORRT_ROOT", "trt")
    assert find_headers() == Path("trt/include")
    Path("trt/include/NvInferVersion.h").write_text(
        "#define NV_TENSORRT_MAJOR 8 //!< major\n#define NV_TENSORRT_MINOR 6\n"
    )
    with pytest.raises(MachineError, match=r"TensorRT 8\.6's"):
        find_headers()


def test_a_failure_to_compile_says_why_and_loses_nothing(cli, monkeypatch):
    for name in ("old.so", "model.onnx"):
        Path(name).write_text("mine")
    Path("broken").mkdir()
    Path("broken/NvInferRuntime.h").write_text("#include <no such header>")

    def refusal(flags, status):
        return cli(f"plugins compile {flags}", status=status).stderr

    assert "libnvinfer-headers-dev" in refusal("-o old.so --include nowhere", 2)
    assert "not a library" in refusal("-o model.onnx --include broken", 2)
    monkeypatch.setenv("CXX", "c++ -E")  # It fails sooner.
    assert "no such header" in refusal("-o old.so --include broken", 3)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "which CXX names" in refusal("-o old.so --include broken", 3)
    assert {p.name: p.read_text() for p in Path().iterdir() if p.is_file()} == dict.fromkeys(
        ("old.so", "model.onnx"), "mine"
    )


@pytest.mark.full
@needs_headers
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_command_compiles_with_warnings_as_errors(cli, monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    monkeypatch.setenv("CXX", f"{compiler} -Werror")
    assert "KiB" in cli("plugins compile --include", headers(), "-o", "a b,c/libours.so").stdout
    assert is_native("a b,c/libours.so")
