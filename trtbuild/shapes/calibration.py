"""What quantisation needs of a collection, and the file that stores it."""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from trtbuild.errors import InputError
from trtbuild.files import os_error
from trtbuild.shapes.feeds import Array, Feed
from trtbuild.shapes.ranges import larger

log = logging.getLogger(__name__)

BINS, _SHIFT = 1 << 14, 17
"""A bin is a float32's exponent and first six bits, so that any two histograms can be added."""
FINITE_BINS = BINS - 64
EDGES = (np.arange(FINITE_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
"""The least magnitude in each bin."""
MOST_SAMPLES, MOST_BYTES = 64, 32 << 20
"""Of the samples that are kept whole. One is kept whatever its size."""
_MERGED = 8
"""How many times as many a merged file may keep, until a run with the model counts them."""
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Activation:
    """One tensor over the samples: a histogram of its magnitudes, and figures by channel."""

    counts: Array
    maxima: Array
    sums: Array

    @classmethod
    def of(cls, array: Array, axis: int, times: int = 1) -> Activation:
        array = np.atleast_2d(array).astype(np.float32, copy=False)
        bits, counts = np.ravel(array).view(np.uint32), np.zeros(BINS, np.int64)
        for start in range(0, len(bits), _BLOCK):
            bins = bits[start : start + _BLOCK] >> _SHIFT & BINS - 1
            counts += np.bincount(bins, minlength=BINS)
        others = tuple(each for each in range(array.ndim) if each != axis % array.ndim)
        with np.errstate(all="ignore"):
            maxima = np.maximum(array.max(others, initial=0), -array.min(others, initial=0))
            return cls(counts * times, maxima, array.sum(others).astype(np.float64) * times)

    def __add__(self, other: Activation) -> Activation:
        if len(self.maxima) != len(other.maxima):
            return self.whole() + other.whole()
        maxima = np.maximum(self.maxima, other.maxima)
        return Activation(self.counts + other.counts, maxima, self.sums + other.sums)

    def whole(self) -> Activation:
        """Return it as one channel."""
        maxima = self.maxima.max(keepdims=True, initial=0)
        return Activation(self.counts, maxima, self.sums.sum(keepdims=True))

    @property
    def largest(self) -> float:
        return float(self.maxima.max(initial=0))

    @property
    def means(self) -> Array:
        return self.sums * (len(self.sums) / max(int(self.counts.sum()), 1))


def key(name: str, axis: int) -> str:
    """Return what a tensor's figures are stored under, for channels on that axis."""
    return f"{axis}:{name}"


@dataclass(frozen=True)
class Packed:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> Packed:
        array = array.astype(str) if array.dtype.kind == "O" else array
        dtype = array.dtype.str if array.dtype.kind in "US" else array.dtype.name
        return cls(dtype, array.shape, array.tobytes())

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Kept:
    """A whole sample, which no histogram counts yet."""

    arrays: dict[str, Packed]
    count: int = 1

    @classmethod
    def of(cls, feed: Feed) -> Kept:
        return cls({name: Packed.of(feed[name]) for name in sorted(feed)})

    @property
    def feed(self) -> Feed:
        return {name: packed.array() for name, packed in self.arrays.items()}

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self.arrays)).hexdigest()

    @property
    def size(self) -> int:
        return sum(len(packed.data) for packed in self.arrays.values())


@dataclass(frozen=True)
class Calibration:
    """Figures over all samples but those with the lowest digests, which are kept whole.

    So neither the samples' order nor their shards change what a build holds out.
    """

    activations: Mapping[str, Activation] = field(default_factory=dict)
    magnitudes: Mapping[str, float] = field(default_factory=dict)
    counted: int = 0
    kept: Mapping[str, Kept] = field(default_factory=dict)
    ceiling: str = "z"
    """The lowest digest that is counted."""

    @property
    def samples(self) -> int:
        return self.counted + sum(kept.count for kept in self.kept.values())

    def __add__(self, other: Calibration) -> Calibration:
        kept = dict(self.kept)
        for digest, own in other.kept.items():
            earlier = kept[digest].count if digest in kept else 0
            kept[digest] = replace(own, count=own.count + earlier)
        known = self.activations
        added = {n: known[n] + own if n in known else own for n, own in other.activations.items()}
        return Calibration(
            {**self.activations, **added},
            larger(self.magnitudes, other.magnitudes),
            self.counted + other.counted,
            dict(sorted(kept.items())),
            min(self.ceiling, other.ceiling),
        )

    def surplus(self, most: int = MOST_SAMPLES, most_bytes: int = MOST_BYTES) -> list[str]:
        """Return the digests of the kept samples that lie beyond those limits."""
        digests, size = [*self.kept], 0
        for place, digest in enumerate(digests):
            size += self.kept[digest].size
            if place >= most or digest >= self.ceiling or (place and size > most_bytes):
                return digests[place:]
        return []

    def without(self, digests: Sequence[str]) -> Calibration:
        gone = set(digests)
        kept = {digest: own for digest, own in self.kept.items() if digest not in gone}
        return replace(self, kept=kept, ceiling=min([self.ceiling, *digests]))

    def encoded(self) -> bytes:
        def packed(own: Activation) -> tuple[Packed, ...]:
            bins = np.flatnonzero(own.counts).astype(np.uint16)
            return (*map(Packed.of, (bins, own.counts[bins], own.maxima, own.sums)),)

        activations = {name: packed(own) for name, own in sorted(self.activations.items())}
        stored = _Stored(
            activations, dict(self.magnitudes), self.counted, dict(self.kept), self.ceiling
        )
        return msgspec.msgpack.encode(stored)

    @classmethod
    def read(cls, path: Path, digest: str) -> Calibration:
        """Read the file whose digest the statistics hold. Its first line says what it is."""
        hint = "keep it with its range file, or run `trtbuild collect --calibrate` again"
        if not path.exists():
            raise InputError(f"the calibration {path} is missing", hint=hint)
        try:
            data = path.read_bytes()
            if hashlib.sha256(data).hexdigest() != digest:
                raise ValueError("it is not the file that the statistics beside it describe")
            stored = msgspec.msgpack.decode(memoryview(data)[data.index(b"\n") + 1 :], type=_Stored)
            activations = {name: _unpacked(*parts) for name, parts in stored.activations.items()}
        except OSError as error:
            raise os_error(f"read {path}", error) from error
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"{path} is damaged", str(error), hint=hint) from error
        return cls(activations, stored.magnitudes, stored.counted, stored.kept, stored.ceiling)


@dataclass(frozen=True)
class _Stored:
    activations: dict[str, tuple[Packed, ...]]
    magnitudes: dict[str, float]
    counted: int
    kept: dict[str, Kept]
    ceiling: str


def _unpacked(bins: Packed, counts: Packed, maxima: Packed, sums: Packed) -> Activation:
    dense = np.zeros(BINS, np.int64)
    dense[bins.array()] = counts.array()
    return Activation(dense, maxima.array(), sums.array())


def merged(calibrations: Sequence[Calibration]) -> Calibration:
    whole = functools.reduce(Calibration.__add__, calibrations)
    limits = _MERGED * MOST_SAMPLES, _MERGED * MOST_BYTES
    if lost := replace(whole, ceiling=Calibration.ceiling).surplus(*limits):
        log.warning(
            "%d of %d samples are left out of the calibration, as a merged file keeps at most "
            "%d whole ones, in %d MiB; fewer, larger shards lose none",
            sum(whole.kept[digest].count for digest in lost),
            whole.samples,
            limits[0],
            limits[1] >> 20,
        )
    return whole.without(lost)
