"""A few of the samples, kept as they pass, for checking a build."""

from __future__ import annotations

from trtbuild.calibration.sample import Sample

_MOST = 3


def _volume(sample: Sample) -> int:
    return sum(array.size for array in sample.feed.values())


class Picks:
    """The smallest and the largest, filled up with the first."""

    def __init__(self) -> None:
        self.offered = 0
        self._first: list[Sample] = []
        self._smallest: Sample | None = None
        self._largest: Sample | None = None

    def offer(self, sample: Sample) -> None:
        if not sample.is_real:
            return
        self.offered += 1
        is_smallest = not self._smallest or 0 < _volume(sample) < _volume(self._smallest)
        is_largest = not self._largest or _volume(sample) > _volume(self._largest)
        if is_smallest or is_largest or self.offered <= _MOST:
            # A loader may fill the same arrays again.
            own = Sample(sample.source, {name: x.copy() for name, x in sample.feed.items()})
            self._first += [own] if self.offered <= _MOST else []
            self._smallest = own if is_smallest else self._smallest
            self._largest = own if is_largest else self._largest

    def samples(self) -> list[Sample]:
        """Return the samples, the smallest first."""
        chosen = dict.fromkeys(filter(None, (self._smallest, self._largest, *self._first)))
        return sorted(list(chosen)[:_MOST], key=_volume)
