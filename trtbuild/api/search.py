"""Search for the fastest choice of regions: everything, then each family, then each kind.

A cut makes one region's time depend on its neighbours', so whole engines are compared, and the
wider changes come first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from trtbuild.artifact.manifest import Choice

MOST_KINDS = 32
"""About so many builds try kinds. Where there are more, neighbours in a family go together."""

Trial = Callable[[str, Mapping[str, bool]], tuple[Sequence[Choice], float] | None]
"""Builds with those choices, and returns the regions and a call's time, unless it fails."""


class _State(NamedTuple):
    tuned: dict[str, bool]
    regions: Sequence[Choice]
    time: float

    def fused(self, *names: str) -> list[bool]:
        """Return whether each region of those families or kinds is fused."""
        return [r.fused for r in self.regions if r.family in names or r.kind in names]


class Search:
    def __init__(self, trial: Trial, regions: Sequence[Choice], time: float) -> None:
        self._trial, self._best = trial, _State({}, regions, time)
        self._seen = [*regions]
        self.times: dict[str, tuple[float, float]] = {}
        """For each family or kind that could be done both ways, our time and TensorRT's."""

    @property
    def tuned(self) -> dict[str, bool]:
        return self._best.tuned

    def run(self) -> None:
        if (families := self._families())[1:]:
            self._compare("operators", families)
        for family in self._families():
            self._compare(family, [family])
        for kinds in [*self._groups()]:
            self._compare(kinds[0] + f", and {len(kinds) - 1} more" * bool(kinds[1:]), kinds)

    def _families(self) -> list[str]:
        return [*dict.fromkeys(region.family for region in self._seen)]

    def _groups(self) -> Iterator[list[str]]:
        """Yield the kinds that have been seen both ways, where a family has several."""
        ways = {(region.kind, region.fused) for region in self._seen}
        free: dict[str, dict[str, None]] = {}
        for region in self._seen:
            if region.kind and (region.kind, not region.fused) in ways:
                free.setdefault(region.family, {})[region.kind] = None
        lists = [[*kinds] for kinds in free.values() if len(kinds) > 1]
        step = -(-sum(map(len, lists)) // MOST_KINDS)
        for kinds in lists:
            yield from (kinds[start : start + step] for start in range(0, len(kinds), step))

    def _compare(self, what: str, names: Sequence[str]) -> None:
        """Try them all ours and all TensorRT's, and keep the fastest of those and the present."""
        before = self._best
        ours, theirs = (self._with(what, before, names, is_ours) for is_ours in (True, False))
        if ours and theirs and sum(ours.fused(*names)) > sum(theirs.fused(*names)):
            self.times[what] = ours.time, theirs.time
            self._best = min(theirs, ours, before, key=lambda state: state.time)

    def _with(self, what: str, state: _State, names: Sequence[str], is_ours: bool) -> _State | None:
        tuned, now = state.tuned | dict.fromkeys(names, is_ours), state.fused(*names)
        if tuned == state.tuned or (now and all(fused == is_ours for fused in now)):
            return state._replace(tuned=tuned)
        if (result := self._trial(what, tuned)) is None:
            return None
        self._seen += result[0]
        return _State(tuned, *result)
