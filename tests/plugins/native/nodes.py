"""The operators' examples as native nodes, and the library for the tests."""

import functools
import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.operators import EXAMPLES, tensors
from trtbuild.errors import MachineError
from trtbuild.files import locked
from trtbuild.plugins.compiler import FOLDER
from trtbuild.plugins.native import library
from trtbuild.plugins.native.encoding import encode
from trtbuild.plugins.native.node import Node, describe
from trtbuild.shapes.ranges import Span

STRICT = ("-Werror", "-Wl,-z,defs")
FIRSTS = [name for name in EXAMPLES if name.endswith("-0")]


def headers():
    """TensorRT's, from beside the repository or from this machine."""
    shared = ROOT.parent / "shared" / "tensorrt-headers"
    try:
        return library.find_headers(shared if shared.is_dir() else None)
    except MachineError:
        return None


def compiled(folder):
    """The library, made once for all the workers. With no headers it is only the core."""
    path = Path(folder, "libtrtbuild_plugins.so")
    with locked(path):
        if not path.exists():
            library.compile_library(path, headers(), flags=STRICT, core_only=not headers())
    return path


@functools.cache
def temporary_library():
    """For scripts. TRTBUILD_LIBRARY names one that is there already."""
    temporary_library.folder = tempfile.TemporaryDirectory()
    return os.environ.get("TRTBUILD_LIBRARY") or compiled(temporary_library.folder.name)


needs_headers = pytest.mark.skipif(not headers(), reason="needs TensorRT's headers")


def is_fixed(operator, index, rank, axis):
    """Whether a model fixes that dim, as the kernel is compiled for it."""
    match type(operator).__name__:
        case "Attention" | "Rotary":
            orders = operator.layout.split(",")
            if index >= len(orders):
                return type(operator).__name__ == "Rotary" and axis == rank - 1
            return orders[index][axis] in "3hd"
        case "Conv":
            return index in (1, 2)
        case "QuantisedLinear" | "QuantisedConv":
            return index in (1, 2, 3) or axis == rank - 1
        case "Lstm" | "Gru":
            return index == 1
        case "SqueezeExcite" | "ExcitedConv":
            return index > 0
        case "Norm" | "Embedding" | "GroupNorm":
            return axis == rank - 1
    return operator.name() == "TrtbuildScatterND" and index == 1


def node_of(operator, arrays, most=1 << 20):
    """With each size that can vary going from 0 to `most`."""
    inputs, outputs = tensors(operator, arrays)

    def spans(sizes, fixed=lambda axis: False):
        return tuple(
            Span(n, n, n) if fixed(axis) else Span(0, n, max(n, most))
            for axis, n in enumerate(sizes)
        )

    return Node(
        operator,
        tuple(x.dtype for x in inputs),
        tuple(
            spans(x.shape, functools.partial(is_fixed, operator, n, len(x.shape)))
            for n, x in enumerate(inputs)
        ),
        tuple(spans(array.ravel().tolist()) for array in arrays[len(inputs) :]),
        tuple(spans(x.shape) for x in outputs),
    )


def names_only(program, architecture):
    """In the place of compiled code, for tests that launch nothing: its kernels' names."""
    files = (FOLDER / program.source).parent.glob("*.cu*")
    names = {n for file in files for n in re.findall(rb"(\w+)\(", file.read_bytes())}
    return b"\0".join([*sorted(names), b""]), b"(".join([*sorted(names), b""])


@functools.cache
def described(name, architectures=(80, 90)):
    return describe(node_of(*EXAMPLES[name]), architectures)


def without_code(name):
    return encode(described(name), names_only)
