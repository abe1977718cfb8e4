"""One model's calls on disk: a count for each combination of shapes, and a spread of samples.

Any number of threads and processes share it, and each call is on disk when it returns, so a
process that is killed loses nothing. The file of calls is lines of text. The first has the number
of calls and the bar for a sample; each other has a count, and the shapes as JSON. Numbers have a
fixed width, so that they change in place.

Call n ranks as the fractional part of n times the golden ratio, and the lowest ranks are kept. At
any length those lie evenly over the calls, and unlike every n-th call they fall into step with no
cycle of the program's.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

CALLS, SAMPLES = "calls.txt", "samples"
_WIDTH = 20
_HEADER = 2 * _WIDTH + 2
_RANKS, _GOLDEN = 1 << 64, 0x9E3779B97F4A7C15
_SAMPLE = re.compile(r"(\d+)-(\d+)\.npz")
"""The number of the call, and the offset of its line."""

if TYPE_CHECKING:
    Key = tuple[tuple[str, tuple[int, ...], tuple[int, ...] | None], ...]
    """Each input's name, its shape, and its contents if it is a shape tensor."""


def _rank(call: int) -> int:
    return call * _GOLDEN % _RANKS


def _write(file: int, data: bytes, offset: int) -> None:
    while data:
        done = os.pwrite(file, data, offset)
        data, offset = data[done:], offset + done


def _digits(number: int) -> bytes:
    return b"%0*d" % (_WIDTH, number)


@contextmanager
def exclusive(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open and lock a file or a folder. None stays open, as a daemon closes what it inherits."""
    file = os.open(path, flags, 0o666)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file
    finally:
        try:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the lock.
        finally:
            os.close(file)


class Ledger:
    def __init__(self, folder: str, most_samples: int = 0, most_bytes: int = 0) -> None:
        self.most_samples, self._most_bytes = most_samples, most_bytes
        self._path, self._samples = os.path.join(folder, CALLS), os.path.join(folder, SAMPLES)
        self._offsets: dict[Key, int] = {}
        self._end = _HEADER
        self._identity = 0

    def add(self, key: Key, arrays: Callable[[], Mapping[str, Any]] | None = None) -> None:
        """Count a call. `arrays` is asked only if the call is to be a sample.

        Raises SampleError if the call was counted, but its sample could not be kept.
        """
        with exclusive(self._path, os.O_RDWR | os.O_CREAT) as file:
            header = os.pread(file, _HEADER, 0)
            call, bar = map(int, header.split()) if header else (0, _RANKS)
            _write(file, b"%b %b\n" % (_digits(call + 1), _digits(bar)), 0)
            offset = self._count(file, key)
            if arrays and self.most_samples and _rank(call) < bar:
                try:
                    self._save(f"{call:06}-{offset}.npz", arrays())
                except Exception as error:
                    raise SampleError(error) from error
                _write(file, _digits(min(bar, self._thin())), _WIDTH + 1)

    def _count(self, file: int, key: Key) -> int:
        status = os.fstat(file)
        if status.st_ino != self._identity or status.st_size < self._end:  # It was begun anew.
            self._offsets, self._end, self._identity = {}, _HEADER, status.st_ino
        if key not in self._offsets:
            for offset, end, _, found in _lines(file, self._end):
                self._offsets[found], self._end = offset, end
        if key in self._offsets:
            offset = self._offsets[key]
            _write(file, _digits(int(os.pread(file, _WIDTH, offset)) + 1), offset)
            return offset
        _write(file, b"%b %b\n" % (_digits(1), json.dumps(key).encode()), self._end)
        return self._end

    def _save(self, name: str, arrays: Mapping[str, Any]) -> None:
        import numpy as np

        if (size := sum(array.nbytes for array in arrays.values())) > self._most_bytes:
            raise ValueError(f"one takes {size:,} bytes, and {self._most_bytes:,} are allowed")
        os.makedirs(self._samples, exist_ok=True)
        staged = os.path.join(self._samples, ".part")
        try:
            with zipfile.ZipFile(staged, "w") as archive:
                for key, array in arrays.items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(str) if array.dtype.hasobject else array)
            os.replace(staged, os.path.join(self._samples, name))
        finally:
            if os.path.exists(staged):
                os.unlink(staged)

    def _thin(self) -> int:
        """Delete the samples beyond the limits, and return the lowest rank among those."""
        size, bar = 0, _RANKS
        ranked = sorted((_rank(call), path) for path, call, _ in self.samples())
        for number, (rank, path) in enumerate(ranked):
            size += os.path.getsize(path)
            if number >= self.most_samples or (number and size > self._most_bytes):
                os.unlink(path)
                bar = min(bar, rank)
        return bar

    def samples(self) -> list[tuple[str, int, int]]:
        """Return each sample's path, the number of its call, and the offset of its line."""
        names = os.listdir(self._samples) if os.path.isdir(self._samples) else []
        matches = filter(None, map(_SAMPLE.fullmatch, names))
        return [(os.path.join(self._samples, m[0]), int(m[1]), int(m[2])) for m in matches]

    @contextmanager
    def held(self) -> Iterator[dict[int, tuple[Key, int]]]:
        """Yield each line's key and count, by offset. No call is added meanwhile."""
        with exclusive(self._path, os.O_RDWR | os.O_CREAT) as file:
            yield {offset: (key, count) for offset, _, count, key in _lines(file, _HEADER)}


class SampleError(Exception):
    """A sample could not be kept."""


def _lines(file: int, offset: int) -> Iterator[tuple[int, int, int, Key]]:
    """Yield each whole line's start, end, count and key. The next line overwrites a torn one."""
    text = os.pread(file, max(os.fstat(file).st_size - offset, 0), offset)
    for line in text.split(b"\n")[:-1]:
        inputs = json.loads(line[_WIDTH:])
        key = tuple((n, tuple(s), None if v is None else tuple(v)) for n, s, v in inputs)
        yield offset, offset + len(line) + 1, int(line[:_WIDTH]), key
        offset += len(line) + 1
