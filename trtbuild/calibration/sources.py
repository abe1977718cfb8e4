"""Samples from files, folders, globs, Python loaders and iterables, one at a time."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.calibration import shape_logs
from trtbuild.calibration.arrays import PB_INPUT, read_arrays, read_test_data_set
from trtbuild.calibration.image_options import ImageOptions, Images
from trtbuild.calibration.loaders import Loader
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.shapes.feeds import Array, conform
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)

Item = PathLike | Images | Mapping[str, Any] | Array
Data = Item | Iterable[Item]
"""A path or a sample, or any iterable of them."""

_ARRAYS = (".npz", ".npy")
_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
LOADER = re.compile(r"(.+\.py)(?::(\w+))?")
_KINDS = (
    "give .npz or .npy files, pictures, test_data_set folders, .csv or .jsonl shape logs, "
    "a folder or glob of those, or file.py[:function]"
)
_Pending = Callable[[], Sample]


def items_of(data: Data) -> Iterable[Item]:
    is_one = isinstance(data, str | os.PathLike | Images | Mapping | np.ndarray)
    return [data] if is_one else data  # type: ignore[return-value, list-item]


def with_image_options(data: Data, options: ImageOptions) -> Data:
    items = items_of(data)
    wrapped = (Images(x, options) if isinstance(x, str | os.PathLike) else x for x in items)
    return list(wrapped) if isinstance(items, Sequence) else wrapped


@dataclass(frozen=True)
class _Part:
    pending: Iterable[_Pending]
    size: int | None


class Samples:
    """Checked samples for a model. Paths are resolved at once, and read only when reached."""

    def __init__(
        self,
        data: Data,
        inputs: Sequence[TensorSpec],
        shape_inputs: Collection[str] = (),
        *,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        """`shard` (i, n) takes every n-th sample from the i-th on."""
        self._inputs, self._shape_inputs, self._shard = inputs, shape_inputs, shard
        items = items_of(data)
        self._parts: Iterable[_Part] = itertools.starmap(self._part, enumerate(items))
        self.total: int | None = None
        """How many there are, if that is known before reading them."""
        if isinstance(items, Sequence):
            self._parts = list(self._parts)
            if None not in (sizes := [part.size for part in self._parts]):
                self.total = len(range(shard[0], sum(filter(None, sizes)), shard[1]))

    def __iter__(self) -> Iterator[Sample]:
        empty, (first, step) = True, self._shard
        everything = (pending for part in self._parts for pending in part.pending)
        for pending in itertools.islice(everything, first, None, step):
            empty = False
            yield pending()
        if empty and step > 1:
            raise InputError("this shard holds no samples", hint="use fewer shards")
        if empty:
            raise InputError("the data holds no samples", hint=_KINDS)

    def _later(self, source: str, read: Callable[..., object], *arguments: object) -> _Pending:
        return lambda: Sample(source, conform(read(*arguments), self._inputs, source))

    def _given(self, source: str, raw: object) -> _Pending:
        return self._later(source, lambda: raw)

    def _part(self, number: int, item: object) -> _Part:
        options = ImageOptions()
        if isinstance(item, Images):
            options, item = item.options, item.path
        if not isinstance(item, str | os.PathLike):
            return _Part([self._given(f"sample {number}", item)], 1)
        text = str(os.fspath(item))
        if match := LOADER.fullmatch(text):
            loader = Loader(Path(match[1]), match[2] or "load_data")
            return _Part(
                (self._given(f"sample {n} of {loader}", x) for n, x in enumerate(loader)), None
            )
        files = data_files(text)
        if files[0].lower().endswith(shape_logs.SUFFIXES):
            logs = (shape_logs.read_log(Path(f), self._inputs, self._shape_inputs) for f in files)
            return _Part((lambda row=row: row for rows in logs for row in rows), None)
        if files[0].lower().endswith(_PICTURES):
            from trtbuild.calibration.images import Pictures

            pictures = Pictures(self._inputs, options)
            starts = range(0, len(files), pictures.batch)
            groups = [files[start : start + pictures.batch] for start in starts]
            return _Part(
                [self._later(group[0], pictures.batch_of, group) for group in groups], len(groups)
            )
        if files[0].lower().endswith(_ARRAYS):
            return _Part((self._later(file, read_arrays, file) for file in files), len(files))
        folders, names = dict.fromkeys(map(os.path.dirname, files)), [s.name for s in self._inputs]
        sets = [self._later(folder, read_test_data_set, Path(folder), names) for folder in folders]
        return _Part(sets, len(sets))


def data_files(text: str) -> list[str]:
    """The files that a path or glob stands for. They are all of one kind."""
    if match := LOADER.fullmatch(text):
        return [match[1]]
    matches = [text] if os.path.exists(text) else glob.glob(text, recursive=True)
    if not matches:
        raise InputError(f"no such data: {text}", hint=_KINDS)
    files = _walk(matches)
    kinds = {
        "arrays": [file for file in files if file.lower().endswith(_ARRAYS)],
        "test data sets": [file for file in files if PB_INPUT.fullmatch(os.path.basename(file))],
        "pictures": [file for file in files if file.lower().endswith(_PICTURES)],
        "shape logs": [file for file in files if file.lower().endswith(shape_logs.SUFFIXES)],
    }
    found = [kind for kind in kinds if kinds[kind]]
    if not found:
        is_file = os.path.isfile(text)
        fault = "is not a kind of data that trtbuild reads" if is_file else "holds no samples"
        raise InputError(f"{text} {fault}", hint=_KINDS)
    if found[1:]:
        log.warning(
            "of %s, the %s are read, and not the %s", text, found[0], " or ".join(found[1:])
        )
    return kinds[found[0]]


def array_files(paths: Iterable[str]) -> list[str]:
    return [file for file in _walk(paths) if file.lower().endswith(_ARRAYS)]


def _walk(paths: Iterable[str]) -> list[str]:
    """The files among and under `paths`, hidden ones aside, with 2 sorted before 10."""
    found = set()
    for path in paths:
        found.update([] if os.path.isdir(path) else [path])
        for folder, folders, names in os.walk(path):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            found.update(os.path.join(folder, name) for name in names if not name.startswith("."))
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda m: m[0].zfill(20), path), path))
