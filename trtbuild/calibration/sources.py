"""Samples from files, folders, globs, Python loaders and iterables, one at a time."""

from __future__ import annotations

import itertools
import logging
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild.calibration import finding, shape_logs
from trtbuild.calibration.arrays import read_arrays, read_test_data_set
from trtbuild.calibration.data import LOADER, Data, Item, items_of
from trtbuild.calibration.image_options import ImageOptions, Images
from trtbuild.calibration.loaders import Loader
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.shapes.feeds import Array, Feed, conform
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)


_Pending = Callable[[], Sample]


class _Files(list[str]):
    """A list of data files of one kind."""


@dataclass(frozen=True)
class _Part:
    pending: Iterable[_Pending]
    size: int | None


class Samples:
    """A model's checked samples. Paths are resolved at once, and read only when reached."""

    def __init__(
        self,
        data: Data,
        inputs: Sequence[TensorSpec],
        shape_inputs: Collection[str] = (),
        *,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        """Take the samples of `data`, or with `shard` (i, n), every n-th from the i-th on."""
        self._inputs, self._shape_inputs, self._shard = inputs, shape_inputs, shard
        items = items_of(data)
        self._parts: Iterable[_Part] = itertools.starmap(self._part, _grouped(items))
        self._has_warned = False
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
            raise InputError("the data holds no samples", hint=finding.ACCEPTED)

    def _later(self, source: str, read: Callable[..., object], *arguments: object) -> _Pending:
        return lambda: Sample(source, conform(read(*arguments), self._inputs, source))

    def _given(self, source: str, raw: object) -> _Pending:
        return self._later(source, lambda: raw)

    def _read(self, file: str) -> Feed | Array:
        """Read a file. Arrays that `numpy.savez` numbered go to the inputs in order."""
        arrays, names = read_arrays(file), [spec.name for spec in self._inputs]
        numbered = [f"arr_{number}" for number in range(len(names))]
        if not isinstance(arrays, dict) or arrays.keys() != set(numbered) or "arr_0" in names:
            return arrays
        if names[1:] and not self._has_warned:
            log.warning("%s does not name its arrays, so they are %s", file, ", ".join(names))
            self._has_warned = True
        return {name: arrays[key] for name, key in zip(names, numbered, strict=True)}

    def _part(self, number: int, item: object, options: ImageOptions) -> _Part:
        if isinstance(item, str | os.PathLike) and (match := LOADER.fullmatch(os.fspath(item))):
            loader = Loader(Path(match[1]), match[2] or "load_data")
            return _Part(
                (self._given(f"sample {n} of {loader}", x) for n, x in enumerate(loader)), None
            )
        if not isinstance(item, _Files):
            return _Part([self._given(f"sample {number}", item)], 1)
        files, kind = item, finding.kind_of(item[0])
        if kind == finding.LOGS:
            logs = (shape_logs.read_log(Path(f), self._inputs, self._shape_inputs) for f in files)
            return _Part((lambda row=row: row for rows in logs for row in rows), None)
        if kind == finding.PICTURES:
            from trtbuild.calibration.images import Pictures

            pictures = Pictures(self._inputs, options)
            starts = range(0, len(files), pictures.batch)
            groups = [files[start : start + pictures.batch] for start in starts]
            return _Part(
                [self._later(group[0], pictures.batch_of, group) for group in groups], len(groups)
            )
        if kind == finding.ARRAYS:
            return _Part((self._later(file, self._read, file) for file in files), len(files))
        folders, names = dict.fromkeys(map(os.path.dirname, files)), [s.name for s in self._inputs]
        sets = [self._later(folder, read_test_data_set, Path(folder), names) for folder in folders]
        return _Part(sets, len(sets))


def _grouped(items: Iterable[Item]) -> Iterator[tuple[int, object, ImageOptions]]:
    """Yield each item's number, itself and its options, with paths as lists of their files.

    A run of single pictures or tensors, as from a glob that the shell expanded, is one list.
    """

    def resolved() -> Iterator[tuple[object, tuple[int, Any, ImageOptions]]]:
        for number, item in enumerate(items):
            given, options = item, ImageOptions()
            if isinstance(item, Images):
                given, options = item.path, item.options
            if not isinstance(given, str | os.PathLike) or LOADER.fullmatch(
                text := os.fspath(given)
            ):
                yield number, (number, given, options)
                continue
            found = finding.find(text)
            for note in found.notes():
                log.warning("%s", note)
            kind = finding.kind_of(found.files[0])
            joins = found.files == [text] and kind in (finding.PICTURES, finding.TEST_SETS)
            yield (kind, options) if joins else number, (number, _Files(found.files), options)

    for key, group in itertools.groupby(resolved(), operator.itemgetter(0)):
        number, first, options = next(group)[1]
        if isinstance(key, tuple):
            first.extend(file for _, (_, files, _) in group for file in files)
        yield number, first, options
