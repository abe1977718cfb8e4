"""Time an engine at its profile's corners, or at the commonest shapes of some data."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from trtbuild import serial
from trtbuild.artifact.backends import Backend
from trtbuild.calibration.data import Data
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.progress import Progress, silent
from trtbuild.runtime import profiling
from trtbuild.runtime.bench import Timing, throughput, time_call
from trtbuild.runtime.edges import samples_for
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Specialization, is_onnx
from trtbuild.shapes.feeds import Feed, conform, synthesise
from trtbuild.shapes.ranges import Point, Shape, corner_points

log = logging.getLogger(__name__)

MAX_STREAMS = 64


@dataclass(frozen=True)
class Benchmark:
    gpu: str
    backend: Backend
    precision: str
    context_memory: int
    iterations: int
    timings: list[Timing]


def bench(
    engine: PathLike,
    data: Data | None = None,
    *,
    iterations: int = 200,
    shapes: int = 8,
    graphs: bool = True,
    streams: Sequence[int] = (),
    profile: bool = False,
    device: int | None = None,
    specialization: Specialization | None = None,
    plugin_libraries: Sequence[PathLike] = (),
    progress: Progress = silent,
) -> Benchmark:
    """Time an engine at its profiles' corners, or at the `shapes` commonest shapes of `data`.

    Args:
        streams: Also measure the throughput with each of these numbers of streams.
        profile: Also give each kernel's time, with the model's nodes that it does.
    """
    if not all(isinstance(n, int) and 1 <= n <= MAX_STREAMS for n in streams):
        raise InputError(
            f"cannot time with {', '.join(map(str, streams))} streams",
            hint=f"give numbers from 1 to {MAX_STREAMS}",
        )
    if is_onnx(Path(engine)):
        raise InputError(f"{engine} is a model, not an engine", hint="run `trtbuild build` first")
    load = functools.partial(
        GpuSession,
        Path(engine),
        device=device,
        graphs=int(graphs),
        specialization=specialization,
        plugin_libraries=plugin_libraries,
        progress=progress,
    )
    with load() as session, ExitStack() as stack:
        manifest = session.manifest
        if data is None:
            feeds = [
                synthesise(session.inputs, point) for point in corner_points(manifest.profiles)
            ]
        else:
            feeds = _commonest(session, data, shapes)
        timings: list[Timing] = []
        for feed in feeds:
            progress("Timing", len(timings), len(feeds))
            timings.append(time_call(session, feed, iterations))
        others = [stack.enter_context(load()) for _ in range(max(streams, default=1) - 1)]
        for number, feed in enumerate(feeds if streams else ()):
            progress("Timing streams", number, len(feeds))
            rates = [throughput([session, *others][:n], feed, iterations) for n in streams]
            timings[number] = replace(timings[number], throughput=rates)
        for number, feed in enumerate(feeds if profile else ()):  # Last, as CUPTI slows launches.
            progress("Profiling", number, len(feeds))
            timings[number] = replace(timings[number], profile=profiling.profile(session, feed))
        memory = session.context_memory
    return Benchmark(
        str(session.gpu), manifest.backend, manifest.precision, memory, iterations, timings
    )


@dataclass(frozen=True)
class Regression:
    shapes: dict[str, Shape]
    before: float
    after: float
    passed: bool


def read_benchmark(path: Path) -> Benchmark:
    return serial.read(Benchmark, path, hint="write it with `trtbuild bench --json`")


def against(baseline: Benchmark, result: Benchmark, allowed: float) -> list[Regression]:
    """Compare the median times with a baseline's, with inputs on the device."""
    if baseline.gpu != result.gpu:
        log.warning("the baseline is from %s, and this is %s", baseline.gpu, result.gpu)
    before = {Point(timing.shapes): timing.device.p50 for timing in baseline.timings}
    found = []
    for timing in result.timings:
        if (old := before.get(Point(timing.shapes))) is None:
            log.warning("the baseline has no time for %s", Point(timing.shapes))
        else:
            new = timing.device.p50
            found.append(Regression(timing.shapes, old, new, new <= old * (1 + allowed)))
    if not found:
        raise InputError(
            "the baseline has none of these shapes", hint="time the same DATA for both"
        )
    return found


def _commonest(session: GpuSession, data: Data, limit: int) -> list[Feed]:
    """Return a feed for each of the commonest shapes, holding only `limit` samples."""
    counts: Counter[Point] = Counter()
    held: dict[Point, Sample] = {}
    for sample in samples_for(session, data):
        point = sample.point(session.shape_inputs)
        counts[point] += sample.count
        held.setdefault(point, sample)
        if len(held) > limit:
            del held[min(held, key=counts.__getitem__)]
    spare = next(iter(held.values())).feed
    points = sorted((point for point, _ in counts.most_common(limit)), key=Point.sort_key)
    feeds = (held[p].feed if p in held else synthesise(session.inputs, p, spare) for p in points)
    return [conform(feed, session.inputs, "a sample") for feed in feeds]
