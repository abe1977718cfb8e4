"""Time an engine as a caller would see it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Context
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.profiling import Profile
from trtbuild.runtime.replay import Replay
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Shape

_WARM_UP = 10


@dataclass(frozen=True)
class Latency:
    """A call's wall-clock microseconds, the wait for its results included."""

    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Throughput:
    """Calls a second, with every stream kept busy."""

    streams: int
    device: float
    with_copies: float
    """From pinned memory to pinned memory."""


@dataclass(frozen=True)
class Timing:
    shapes: dict[str, Shape]
    first_call_ms: float
    device: Latency
    """With inputs and outputs on the device."""
    host: Latency
    """From NumPy arrays to NumPy arrays."""
    throughput: list[Throughput] | None = None
    profile: Profile | None = None


def latency(call: Callable[[], object], iterations: int) -> Latency:
    times = []
    for _ in range(_WARM_UP + iterations):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return Latency(*(round(float(t), 1) for t in np.percentile(times[_WARM_UP:], (50, 90, 99))))


def time_call(session: GpuSession, feed: Feed, iterations: int) -> Timing:
    start = time.perf_counter()
    session.run(feed)
    first = round((time.perf_counter() - start) * 1e3, 1)
    with session.context:
        resident = {name: DeviceArray.upload(array) for name, array in feed.items()}

    def on_device() -> None:
        session.run_device(resident)
        session.synchronize()

    shapes = {name: array.shape for name, array in feed.items()}
    device = latency(on_device, iterations)
    return Timing(shapes, first, device, latency(lambda: session.run(feed), iterations))


def _rate(replays: Sequence[Replay], context: Context, rounds: int, copies: bool) -> float:
    """Return the calls a second. No call is timed by itself, as that would slow the host."""

    def work(own: Sequence[Replay]) -> None:
        with context:
            for replay in [*own] * rounds:
                replay.whole(copies=copies)
            for replay in own:
                replay.stream.synchronize()

    groups = [[replay] for replay in replays] if replays[0].waits else [replays]
    times = []
    with ThreadPoolExecutor(len(groups)) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(work, groups))
            times.append(time.perf_counter() - start)
    return round(rounds * len(replays) / float(np.median(times)), 1)


def throughput(sessions: Sequence[GpuSession], feed: Feed, iterations: int) -> Throughput:
    """Time sessions of one engine, each on its own stream."""
    replays, rounds = (
        [session._replay(feed) for session in sessions],
        -(-iterations // len(sessions)),
    )
    rates = (_rate(replays, sessions[0].context, rounds, copies) for copies in (False, True))
    return Throughput(len(sessions), *rates)
