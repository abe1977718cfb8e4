"""Samples from files, folders, globs, Python loaders and iterables, one at a time."""

from __future__ import annotations

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from trtbuild.calibration.loaders import Loader
from trtbuild.errors import InputError
from trtbuild.files import PathLike, os_error
from trtbuild.shapes.feeds import Array, Feed, conform
from trtbuild.shapes.signature import TensorSpec

Data = PathLike | Mapping[str, Any] | Array | Iterable[PathLike | Mapping[str, Any] | Array]
"""A path or a sample, or any iterable of them."""

_ARRAY_SUFFIXES = (".npz", ".npy")
_KINDS = "give .npz or .npy files, a folder or glob of them, or file.py[:function]"


@dataclass(frozen=True)
class Sample:
    source: str
    feed: Feed


class Samples:
    """Checked samples for a model. Paths are resolved at once, and read only when reached."""

    def __init__(self, data: Data, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        items = [data] if isinstance(data, str | os.PathLike | Mapping | np.ndarray) else data
        self._entries: Iterable[object] = (entry for item in items for entry in _expand(item))
        self.total: int | None = None
        """How many there are, if that is known before reading them."""
        if isinstance(items, Sequence):
            self._entries = entries = list(self._entries)
            if not any(isinstance(entry, Loader) for entry in entries):
                self.total = len(entries)

    def __iter__(self) -> Iterator[Sample]:
        empty = True
        for source, raw in self._raw():
            empty = False
            yield Sample(source, conform(raw, self._inputs, source))
        if empty:
            raise InputError("the data holds no samples", hint=_KINDS)

    def _raw(self) -> Iterator[tuple[str, object]]:
        for number, entry in enumerate(self._entries):
            if isinstance(entry, Loader):
                yield from ((f"sample {n} of {entry}", raw) for n, raw in enumerate(entry))
            elif isinstance(entry, str):
                yield entry, read_arrays(entry)
            else:
                yield f"sample {number}", entry


def _expand(item: object) -> Sequence[object]:
    """A sample as it is; a path as a loader or the names of array files."""
    if not isinstance(item, str | os.PathLike):
        return [item]
    text = str(os.fspath(item))
    if match := re.fullmatch(r"(.+\.py)(?::(\w+))?", text):
        return [Loader(Path(match[1]), match[2] or "load_data")]
    if os.path.isfile(text):
        if not text.lower().endswith(_ARRAY_SUFFIXES):
            raise InputError(f"{text} is not a kind of data that trtbuild reads", hint=_KINDS)
        return [text]
    matches = [text] if os.path.isdir(text) else glob.glob(text, recursive=True)
    if not matches:
        raise InputError(f"no such data: {text}", hint=_KINDS)
    if files := array_files(matches):
        return files
    raise InputError(f"{text} holds no .npz or .npy files", hint=_KINDS)


def array_files(paths: Iterable[str]) -> list[str]:
    """The array files among and under `paths`, hidden ones aside, with 2 sorted before 10."""
    found = set()
    for path in paths:
        found.add(path)
        for folder, folders, names in os.walk(path):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            found.update(os.path.join(folder, name) for name in names if not name.startswith("."))
    files = (path for path in found if path.lower().endswith(_ARRAY_SUFFIXES))
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda m: m[0].zfill(20), path), path))


def read_arrays(path: str) -> Feed | Array:
    try:
        with open(path, "rb") as file:
            loaded: Any = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    except (
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        pickled = "pickle" in str(error)
        raise InputError(
            f"{path} is not a readable NumPy file",
            "it is no array, or holds pickled objects, which could run code"
            if pickled
            else str(error),
            hint="save plain arrays, with numpy.savez(path, name=array)",
        ) from error
