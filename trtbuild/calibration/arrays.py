"""Samples from NumPy's files and from ONNX's test data sets."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from trtbuild import limits
from trtbuild.calibration.finding import PB_INPUT
from trtbuild.errors import InputError
from trtbuild.files import os_error
from trtbuild.quiet import no_warnings
from trtbuild.shapes.feeds import Array, Feed

_DAMAGE = (
    ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError, TokenError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_arrays(path: str) -> Feed | Array:
    try:
        with open(path, "rb") as file, no_warnings():
            if not file.peek(2).startswith(b"PK"):
                limits.check_sample(size := os.fstat(file.fileno()).st_size, path)
                return _read_array(file, size, path)
            with zipfile.ZipFile(file) as archive:
                entries = [
                    entry for entry in archive.infolist() if not entry.filename.endswith("/")
                ]
                limits.check_sample(sum(entry.file_size for entry in entries), path)
                return {
                    e.filename.removesuffix(".npy"): _read_array(archive.open(e), e.file_size, path)
                    for e in entries
                }
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a readable NumPy file",
            str(error)[:300],
            hint="save plain arrays, with numpy.savez(path, name=array)",
        ) from error


def _read_array(file: IO[bytes], size: int, path: str) -> Array:
    """Read an array, checking its header first: NumPy would allocate whatever that claims."""
    if file.read(6) != np.lib.format.MAGIC_PREFIX:
        raise ValueError("it is no array, or holds pickled objects, which could run code")
    is_old = file.read(2)[:1] == b"\1"
    header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
    shape, _, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code")
    limits.check_shape(shape, f"an array in {path}")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is truncated: {size:,} bytes cannot hold {dtype}{list(shape)}")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_test_data_set(folder: Path, names: Sequence[str]) -> Feed:
    """Read tensors by their names where the model has those, or else by their files' numbers."""
    import onnx
    from google.protobuf.message import DecodeError

    numbered = {
        int(m[1]): path for path in folder.iterdir() if (m := PB_INPUT.fullmatch(path.name))
    }
    limits.check_sample(sum(path.stat().st_size for path in numbered.values()), str(folder))
    feed = {}
    for number, path in sorted(numbered.items()):
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == tensor.EXTERNAL:
                raise ValueError("it points to another file")
            limits.check_shape(tensor.dims, str(path))
            array = onnx.numpy_helper.to_array(tensor)
        except (DecodeError, KeyError, *_DAMAGE) as error:
            raise InputError(
                f"{path} is not an ONNX tensor", str(error)[:300], hint="write it again"
            ) from error
        is_named = tensor.name in names or number >= len(names)
        feed[tensor.name or path.stem if is_named else names[number]] = array
    return feed
