"""Share the held-out samples among the measurements, in amounts that bound their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trtbuild.compiler.analysis.batching import why_not_batched
from trtbuild.compiler.quantisation.placement import Trials
from trtbuild.compiler.unit import Unit
from trtbuild.errors import InputError
from trtbuild.model.dependence import analyse
from trtbuild.shapes.feeds import Feed, point_of
from trtbuild.shapes.ranges import Range, nearest_excesses

_PIECE, _HARM, _SCALING, _OUTPUTS = 2e9, 1.3e10, 3.5e10, 3e11
"""Multiply-adds: of one run, and of all the runs of one measurement."""
_MOST_HARM = 16
_ROWS = 1 << 20


def _with_any_batch(bounds: Range) -> Range:
    return replace(bounds, min=(1, *bounds.min[1:]), max=(_ROWS, *bounds.max[1:]))


def share_out(unit: Unit, feeds: Sequence[Feed], work: int) -> tuple[Trials, int]:
    """Return the trials, and how many samples they draw on. `work` is the model's at opt."""
    profile, shape_inputs = unit.profile, analyse(unit.model.graph).shape_inputs
    is_batched = not shape_inputs and all(bounds.opt for bounds in profile.values())
    wider = {name: _with_any_batch(bounds) for name, bounds in profile.items()}
    is_batched = is_batched and why_not_batched(unit.model, wider) is None
    points = [point_of(feed, shape_inputs) for feed in feeds]
    profiles = [wider if is_batched else profile]
    feeds = [f for f, p in zip(feeds, points, strict=True) if not nearest_excesses(profiles, p)]
    if not feeds:
        raise InputError(
            "the error of quantising cannot be measured, as no held-out sample is in the profile",
            f"one is {points[0]}",
            hint="widen the profile, or calibrate on samples of its shapes",
        )
    per_element = work / max(sum(math.prod(bounds.opt) for bounds in profile.values()), 1)

    def cost(feed: Feed) -> float:
        return max(per_element * sum(array.size for array in feed.values()), 1)

    def pieces(number: int, feed: Feed) -> Iterator[tuple[int, Feed]]:
        rows = len(next(iter(feed.values()))) if is_batched else 1
        step = max(int(rows * _PIECE / cost(feed)), 1)
        for start in range(0, rows, step):
            yield (
                number,
                {n: x[start : start + step] for n, x in feed.items()} if is_batched else feed,
            )

    # A piece of each sample in turn, as the rows of one batch are often alike.
    turns = itertools.zip_longest(*itertools.starmap(pieces, enumerate(feeds)))
    numbers, parts = zip(*(piece for turn in turns for piece in turn if piece), strict=True)
    totals = [*itertools.accumulate(map(cost, parts))]

    def within(most: float) -> int:
        return max(sum(total <= most for total in totals), 2)

    trials = Trials(
        parts[: min(within(_HARM), _MOST_HARM)],
        parts[: within(_SCALING)],
        parts[: within(_OUTPUTS)],
    )
    return trials, len(set(numbers[: within(_OUTPUTS)]))
