"""An evenly spread subset of a stream of unknown length, kept on disk."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trtbuild.calibration.sample import Sample


class Spread:
    """An even spread of samples: every n-th, with n doubled whenever `limit` is passed."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._stride = 1
        self._offered = 0
        self._held: dict[int, tuple[str, dict[str, np.dtype[np.generic]]]] = {}

    def offer(self, sample: Sample) -> None:
        number, self._offered = self._offered, self._offered + 1
        if number % self._stride:
            return
        with self._path(number).open("wb") as file:
            for array in sample.feed.values():
                np.save(file, array.astype(str) if array.dtype.kind == "O" else array)
        self._held[number] = sample.source, {name: a.dtype for name, a in sample.feed.items()}
        if len(self._held) > self._limit:
            self._stride *= 2
            for dropped in [held for held in self._held if held % self._stride]:
                self._path(dropped).unlink()
                del self._held[dropped]

    def _path(self, number: int) -> Path:
        return self._folder / str(number)

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[Sample]:
        for number, (source, dtypes) in self._held.items():
            with self._path(number).open("rb") as file:
                feed = {name: np.load(file) for name in dtypes}
            # The .npy format has no name for BF16, and reads it back as raw bytes.
            raw = {name: a.view(dtypes[name]) for name, a in feed.items() if a.dtype.kind == "V"}
            yield Sample(source, feed | raw)
