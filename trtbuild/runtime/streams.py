"""Keep the GPU busy with calls on one stream or several, and time each call's phases."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from trtbuild.gpu.driver import Context, Event, Stream
from trtbuild.runtime.replay import Replay

_IN_FLIGHT = 2
"""Calls for each stream: one is queued while another runs."""


@dataclass(frozen=True)
class Load:
    iterations: int = 10
    """The least on each stream, after the warm-up."""
    warm_up: float = 0.2
    seconds: float = 3.0
    """The least, after the warm-up. With infinity it never ends."""
    copies: bool = True
    overlap: bool = False
    """Whether the copies have streams of their own, and so pass the neighbouring calls' work."""
    threads: bool = False
    """Whether each stream has one, as it always does if the engine makes the host wait."""


class Span(NamedTuple):
    """In milliseconds since the warm-up began."""

    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start


class Query(NamedTuple):
    enqueue: Span
    """On the host's clock. The others are on the GPU's."""
    upload: Span
    compute: Span
    download: Span

    @property
    def latency(self) -> float:
        return self.upload.length + self.compute.length + self.download.length


@dataclass(frozen=True)
class Run:
    warm_ups: int
    queries: list[Query]

    @property
    def seconds(self) -> float:
        first, last = self.queries[0].upload.start, max(q.download.end for q in self.queries)
        return (last - first) / 1e3

    @property
    def rate(self) -> float:
        return len(self.queries) / self.seconds


class _Lane:
    def __init__(self, replay: Replay, load: Load, origin: Event, began: float) -> None:
        self._replay, self._load, self._origin, self._began = replay, load, origin, began
        self._up, self._down = (
            Stream(blocking=False) if load.overlap else replay.stream for _ in range(2)
        )
        self._free = [[Event() for _ in range(6)] for _ in range(_IN_FLIGHT)]
        self._queued = deque[tuple[Span, list[Event]]]()
        self.warm_ups, self.queries = 0, list[Query]()

    @property
    def is_done(self) -> bool:
        load, queries = self._load, self.queries
        return len(queries) >= max(load.iterations, 1) and (
            queries[-1].download.end >= 1e3 * (load.warm_up + load.seconds)
        )

    def step(self) -> None:
        replay, stream, copies = self._replay, self._replay.stream, self._load.copies
        if not self._free:
            self._collect()
        events = self._free.pop()
        if copies:
            events[0].record(self._up)
            replay.upload(self._up)
            events[1].record(self._up).hold(stream)
        events[2].record(stream)
        start = time.perf_counter()
        replay.compute()
        enqueue = Span((start - self._began) * 1e3, (time.perf_counter() - self._began) * 1e3)
        events[3].record(stream)
        if copies:
            events[3].hold(self._down)
            events[4].record(self._down)
            replay.download(self._down)
            events[5].record(self._down)
        self._queued.append((enqueue, events))

    def _span(self, first: Event, last: Event) -> Span:
        length = last.since(first)  # More exact than a difference, which is of 32-bit floats.
        start = first.since(self._origin)
        return Span(start, start + length)

    def _collect(self) -> None:
        enqueue, events = self._queued.popleft()
        events[5 if self._load.copies else 3].synchronize()
        compute = self._span(events[2], events[3])
        up, down = Span(compute.start, compute.start), Span(compute.end, compute.end)
        if self._load.copies:
            up, down = self._span(events[0], events[1]), self._span(events[4], events[5])
        if compute.start < 1e3 * self._load.warm_up:
            self.warm_ups += 1
        elif math.isfinite(self._load.seconds):
            self.queries.append(Query(enqueue, up, compute, down))
        self._free.append(events)

    def drain(self) -> None:
        while self._queued:
            self._collect()


def drive(replays: Sequence[Replay], context: Context, load: Load) -> Run:
    """Run each replay on its own stream, all at once."""
    stop = threading.Event()

    def work(lanes: Sequence[_Lane]) -> None:
        with context:
            try:
                while not (stop.is_set() or all(lane.is_done for lane in everyone)):
                    for lane in lanes:
                        lane.step()
            finally:
                stop.set()
                for lane in lanes:
                    lane.drain()

    with context:
        origin = Event().record(replays[0].stream)
        replays[0].stream.synchronize()
        began = time.perf_counter()
        everyone = [_Lane(replay, load, origin, began) for replay in replays]
    is_threaded = load.threads or replays[0].waits
    own, *others = [[lane] for lane in everyone] if is_threaded else [everyone]
    with ThreadPoolExecutor(len(others) or 1) as pool:
        started = [pool.submit(work, lanes) for lanes in others]
        work(own)
    for each in started:
        each.result()
    queries = sorted((q for lane in everyone for q in lane.queries), key=lambda q: q.upload.start)
    return Run(sum(lane.warm_ups for lane in everyone), queries)
