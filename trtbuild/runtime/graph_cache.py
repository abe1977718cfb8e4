"""Choose which shapes keep their contexts and CUDA graphs, when there is not room for all.

Giving a context another shape is slow, and wears it (see `PlanBinding`). So the common shapes keep
their entries, and the rare ones of each profile take turns in one more, the passing entry.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = tuple[int, Hashable]
"""A profile, and the shapes of a call within it."""
T = TypeVar("T")

_CALLS_AN_ENTRY = 64
"""Counts halve after this many calls for each entry, so that they follow the traffic."""
_MARGIN = 4
"""Beyond twice a settled shape's count, so that chance alone does not unseat it."""


class GraphCache(Generic[T]):
    def __init__(self, capacity: int) -> None:
        """Make a cache in which each profile in use keeps an entry, even beyond `capacity`."""
        self.held: dict[Key, T] = {}
        self._capacity = capacity
        self._passing: dict[int, Key] = {}
        self._calls = Counter[Key]()
        self._since_halving = 0

    def find(self, key: Key) -> T | None:
        """Count a call and return its entry. After a miss, `make_room` and add to `held`."""
        self._calls[key] += 1
        self._since_halving += 1
        if self._since_halving >= _CALLS_AN_ENTRY * self._capacity:
            self._calls = Counter({k: n // 2 for k, n in self._calls.items() if n > 1})
            self._since_halving = 0
        return self.held.get(key)

    def make_room(self, key: Key) -> T | None:
        """Return the entry that is given up, if any. It may be another profile's."""
        if len(self.held) < self._capacity:
            return None
        profile, calls = key[0], self._calls
        sizes = Counter(held[0] for held in self.held)
        settled = [k for k in self.held if k != self._passing.get(k[0])]
        spare = [k for k in settled if k[0] == profile or sizes[k[0]] > 1]
        leaving = min(spare, key=calls.__getitem__, default=None)
        passing = self._passing.get(profile)
        if passing not in self.held:
            self._passing[profile] = key
        elif leaving is None or calls[key] <= 2 * calls[leaving] + _MARGIN:
            leaving, self._passing[profile] = passing, key
        return None if leaving is None else self.held.pop(leaving)
