"""Where a call's time goes on the GPU.

The segments first run one by one, to learn whose each kernel is. Then the call is traced as it
really runs, in its CUDA graphs, with nothing put between its kernels.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trtbuild.artifact.segments import Segment
from trtbuild.errors import MachineError
from trtbuild.gpu.cupti import Activity, activities
from trtbuild.gpu.driver import Buffer, Event, check, cu
from trtbuild.runtime import marks
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.layers import LayerInfo, layers_of
from trtbuild.runtime.pairing import paired
from trtbuild.runtime.replay import Replay
from trtbuild.shapes.feeds import Feed

CALLS = 15
_MARK_VALUE = 0xA7
MARK = "memset", "memset", (1, _MARK_VALUE)
"""What is put around each call, so that a trace can be cut into calls."""
_LEAST_HOLD, _LONGEST_HOLD = 300, 100_000
"""Microseconds. A host that is slower still has filled the queue, or is waiting for the GPU."""
Kind = Literal["kernel", "copy", "memset", "host", "gaps"]


@dataclass(frozen=True)
class Row:
    """One kernel or copy, a segment on the host, or all the gaps."""

    kind: Kind
    name: str
    microseconds: float
    """In one call, the median. While two overlap, the time is the earlier one's."""
    mean: float
    launches: int
    """In one call; more than 1 inside a loop."""
    precision: str
    nodes: list[str]
    segment: int | None = None
    layer: str | None = None


@dataclass(frozen=True)
class Profile:
    rows: list[Row]
    """In the order in which they run."""
    measured: float
    """The microseconds that the same work adds between two CUDA events, when it is not traced."""
    calls: int

    @property
    def total(self) -> float:
        return sum(row.microseconds for row in self.rows)


class Seen(NamedTuple):
    """An activity when the segments ran one by one."""

    activity: Activity
    segment: int | None
    place: int
    """Among its segment's activities, or among those of no segment."""
    after_host: int | None = None
    """The host's segment that ran just before it."""


def exclusive(trace: Sequence[Activity]) -> Iterator[tuple[Activity, float, float]]:
    """Yield each activity with the idle microseconds before it, and those that only it adds.

    A kernel with programmatic dependent launch begins early and waits, which so does not count.
    """
    covered = trace[0].start if trace else 0
    for each in trace:
        start = max(each.start, covered)
        yield each, (start - covered) / 1e3, max(each.end - start, 0) / 1e3
        covered = max(covered, each.end)


def _keys(trace: Sequence[Activity]) -> Iterator[object]:
    """Yield what tells each from the others in any run, though streams may change their order."""
    met = Counter[object]()
    for each in trace:
        met[each[2:]] += 1
        yield each[2:], met[each[2:]]


def _places(
    survey: Sequence[Seen], layers: Callable[[int], Sequence[LayerInfo]]
) -> dict[object, tuple[Seen, int]]:
    """Return each activity by its key, with the index of its layer."""
    launched = defaultdict[int, dict[int, Activity]](dict)
    for seen in survey:
        if seen.segment is not None:
            launched[seen.segment][seen.place] = seen.activity
    whose = {n: paired([*own.values()], layers(n)) for n, own in launched.items()}
    return {
        key: (seen, 0 if seen.segment is None else whose[seen.segment][seen.place])
        for key, seen in zip(_keys([seen.activity for seen in survey]), survey, strict=True)
    }


def tabulate(
    survey: Sequence[Seen],
    traces: Sequence[Sequence[Activity]],
    layers: Callable[[int], Sequence[LayerInfo]],
) -> list[Row]:
    """Return the rows for several traces of one call."""
    known, rows, launches = _places(survey, layers), dict[object, Row](), Counter[object]()
    times = defaultdict[object, list[float]](lambda: [0.0] * len(traces))

    def add(
        call: int, spent: float, kind: Kind, name: str, segment: int | None, index: int
    ) -> None:
        if (key := (name, segment, index)) not in rows:
            own = None if segment is None else layers(segment)[index]
            details = (own.precision, own.nodes, segment, own.name) if own else ("", [], None, None)
            rows[key] = Row(kind, name, 0, 0, 0, *details)
        times[key][call] += spent
        launches[key] += 1

    for call, trace in enumerate(traces):
        for key, (activity, idle, busy) in zip(_keys(trace), exclusive(trace), strict=True):
            seen, index = known.get(key) or (Seen(activity, None, 0), 0)
            if seen.after_host is not None:
                add(call, idle, "host", "ONNX Runtime", seen.after_host, 0)
            elif idle:
                add(call, idle, "gaps", "gaps", None, 0)
            if activity[2:] != MARK:
                add(call, busy, activity.kind, _name(activity), seen.segment, index)
    finished = (
        replace(
            row,
            microseconds=round(statistics.median(times[key]), 2),
            mean=round(statistics.fmean(times[key]), 2),
            launches=max(round(launches[key] / len(traces)), 1),
        )
        for key, row in rows.items()
    )
    return sorted(finished, key=lambda row: row.kind == "gaps")


def _name(activity: Activity) -> str:
    if activity.kind == "kernel":
        return activity.name
    return f"{activity.name}, {activity.size[0]:,} bytes"


def _survey(
    segments: Sequence[Segment], call: Callable[[], None], take: Callable[[], list[Activity]]
) -> list[Seen]:
    numbers = {id(segment): number for number, segment in enumerate(segments)}
    survey: list[Seen] = []
    host: int | None = None

    def note(segment: int | None) -> None:
        nonlocal host
        check(cu.cuCtxSynchronize())
        for place, activity in enumerate(take()):
            survey.append(Seen(activity, segment, place, host))
            host = None

    @contextmanager
    def watch(segment: Segment) -> Iterator[None]:
        nonlocal host
        note(None)
        yield
        note(number := numbers[id(segment)])
        host = number if segment.kind == "host" else host

    token = marks.WATCHER.set(watch)
    try:
        call()
    finally:
        marks.WATCHER.reset(token)
    note(None)
    return survey


def _repeated(replay: Replay, work: Callable[[], object], calls: int) -> Iterator[bool]:
    """Run `work` so many times with the GPU held until all of it is queued, if it can be.

    The host's delays, which tracing lengthens, would otherwise show as gaps. Yield after each run
    whether it counts.
    """
    held = 0 if replay.waits else _LEAST_HOLD
    while calls:
        start = time.perf_counter()
        if held:
            replay.stream.pause(held)
        work()
        is_late = 0 < held < min((time.perf_counter() - start) * 1e6, _LONGEST_HOLD)
        replay.stream.synchronize()
        held, calls = (held * 3 // 2, calls) if is_late else (held, calls - 1)
        yield not is_late


def _measured(replay: Replay, work: Callable[[], object], calls: int) -> float:
    """Return the microseconds between two events around `work`."""
    start, stop = Event(), Event()

    def timed() -> None:
        start.record(replay.stream)
        work()
        stop.record(replay.stream)

    times = [1e3 * stop.since(start) for counts in _repeated(replay, timed, 3 * calls) if counts]
    return statistics.median(sorted(times)[:calls])


def profile(session: GpuSession, feed: Feed, *, copies: bool = True, calls: int = CALLS) -> Profile:
    """Profile one call, from pinned memory to pinned memory unless `copies` is false.

    It is made three times as often as `calls`, and the fastest count, as others may share the GPU.
    """
    replay, stream, segments = session._replay(feed), session.stream, session.manifest.segments
    work = functools.partial(replay.whole, copies=copies)

    def marked() -> None:
        check(cu.cuMemsetD8Async(scrap.pointer, _MARK_VALUE, 1, stream.native))
        work()
        check(cu.cuMemsetD8Async(scrap.pointer, _MARK_VALUE, 1, stream.native))

    with session.context:
        scrap = Buffer(1)
        measured = _measured(replay, work, calls) - _measured(replay, lambda: None, calls)
        with activities() as take:
            survey = _survey(segments, marked, take)
            counted = [*_repeated(replay, marked, 3 * calls)]
            traces = _between_marks(take(), with_marks=replay.waits)
    if len(traces) != len(counted):
        raise MachineError(
            f"CUPTI reported {len(traces)} of {len(counted)} calls",
            hint="run it outside any other profiler",
        )
    traces = sorted(itertools.compress(traces, counted), key=_length)[:calls]
    layers = functools.cache(lambda number: layers_of(session, segments[number]))
    return Profile(tabulate(survey, traces, layers), round(max(measured, 0), 1), calls)


def _between_marks(seen: list[Activity], *, with_marks: bool) -> list[list[Activity]]:
    """Return each call's activities. The marks show what the host does at either end."""
    at = [index for index, each in enumerate(seen) if each[2:] == MARK]
    pairs = zip(at[::2], at[1::2], strict=False)
    return [seen[a : b + 1] if with_marks else seen[a + 1 : b] for a, b in pairs]


def _length(trace: Sequence[Activity]) -> float:
    return sum(idle + busy for _, idle, busy in exclusive(trace))
