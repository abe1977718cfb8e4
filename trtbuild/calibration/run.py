"""The calibration run."""

from __future__ import annotations

import logging
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtbuild.calibration.calibrator import Calibrator
from trtbuild.calibration.data import Data
from trtbuild.calibration.picks import Picks
from trtbuild.calibration.probe import Observation, Probe
from trtbuild.calibration.sample import Sample
from trtbuild.calibration.sources import Samples
from trtbuild.calibration.spread import Spread
from trtbuild.calibration.tally import Tally
from trtbuild.cpu.ort import RunError
from trtbuild.model.dependence import analyse, sized_by_data
from trtbuild.model.load import Model
from trtbuild.progress import Progress
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)

MAGNITUDE_SAMPLES = 64
CHECKPOINT_SECONDS = 60.0

Finish = Callable[[Collection | None], Collection]
"""Gives what was seen, joined to an earlier collection if there is one."""


def observe(
    model: Model,
    data: Data,
    progress: Progress,
    magnitude_samples: int | None = MAGNITUDE_SAMPLES,
    jobs: int = 1,
    shard: tuple[int, int] = (0, 1),
    keep: Callable[[Finish, bool], None] | None = None,
    picks: Picks | None = None,
    instead: ir.Model | None = None,
    calibrate: bool = False,
) -> Finish:
    """Run each new combination of input shapes, and up to `magnitude_samples` of the repeats.

    Every real sample runs if that is None, or if any shape depends on the data. `keep` is given
    what has been seen so far: now and then, and with True if the run is interrupted. `instead` is
    a model with the same answers, which is run in its place. With `calibrate`, every real sample
    also counts towards the calibration.
    """
    dependence = analyse(model.ir.graph)
    samples = Samples(data, model.inputs, dependence.shape_inputs, shard=shard)
    progress("Loading the model", 0, None)
    runs, saved = _Runs(model, instead or model.ir, jobs), time.monotonic()
    runs.calibrator = Calibrator(instead or model.ir) if calibrate else None
    try:
        with runs.pool, tempfile.TemporaryDirectory(prefix="trtbuild-") as folder:
            repeats, started = Spread(Path(folder), magnitude_samples or 1), dict[Point, bool]()
            runs_all = dependence.on_data or magnitude_samples is None
            for done, sample in enumerate(samples, 1):
                point = sample.point(dependence.shape_inputs)
                runs.tally.counts[point] += sample.count
                if picks:
                    picks.offer(sample)
                if point not in started or (sample.is_real and (runs_all or not started[point])):
                    started[point] = sample.is_real
                    runs.start(sample, point)
                elif magnitude_samples and sample.is_real:
                    repeats.offer(sample)
                if runs.calibrator and sample.is_real:
                    runs.calibrator.offer(sample)
                progress("Collecting", done, samples.total)
                if keep and time.monotonic() > saved + CHECKPOINT_SECONDS and runs.tally.has_any():
                    keep(runs.collection, False)
                    saved = time.monotonic()
            for done, sample in enumerate(repeats, 1):
                runs.start(sample, sample.point(dependence.shape_inputs))
                progress("Measuring magnitudes", done, len(repeats))
            runs.settle(0)
    except (KeyboardInterrupt, SystemExit):
        if keep and runs.tally.has_any():
            keep(runs.collection, True)
        raise
    return runs.collection


class _Runs:
    """Threads that run samples on several cores, as ONNX Runtime releases the GIL."""

    def __init__(self, model: Model, probed: ir.Model, jobs: int) -> None:
        self._model, self._jobs = model, jobs
        self._probe, self._on_data = Probe(probed, jobs), sized_by_data(probed.graph)
        self._running: deque[tuple[Point, Future[tuple[Observation, int]]]] = deque()
        self.tally, self.pool = Tally(), ThreadPoolExecutor(jobs)
        self.calibrator: Calibrator | None = None

    def start(self, sample: Sample, point: Point) -> None:
        if self._jobs == 1:
            return self.tally.add(point, *self._observe(sample, point))
        self._running.append((point, self.pool.submit(self._observe, sample, point)))
        return self.settle(self._jobs)

    def settle(self, keeping: int) -> None:
        while len(self._running) > keeping:
            point, future = self._running.popleft()
            self.tally.add(point, *future.result())

    def _observe(self, sample: Sample, point: Point) -> tuple[Observation, int]:
        try:
            if not sample.is_real:
                return self._made_up(point), 1 << 32
            seen, ticket = self._probe.observe(sample.feed), 0
        except RunError as error:
            raise RunError(
                f"the model does not run on {sample.source}: {point}",
                *error.details,
                hint=error.hint,
            ) from error
        for array in sample.feed.values() if self._on_data else ():
            ticket = zlib.crc32(array.tobytes(), ticket)
        return seen, ticket

    def _made_up(self, point: Point) -> Observation:
        """Observe made-up data, which tells no magnitude, and no size that depends on data."""
        try:
            shapes = self._probe.observe(synthesise(self._model.inputs, point)).shapes
        except RunError as error:
            if not self._on_data:
                raise
            log.warning("%s does not run on made-up data: %s", point, *error.details)
            shapes = point.shapes
        return Observation({n: s for n, s in shapes.items() if n not in self._on_data}, None)

    def collection(self, earlier: Collection | None) -> Collection:
        found = self.tally.finish(self._model.digest, earlier, self._made_up)
        found = replace(found, calibration=earlier.calibration if earlier else None)
        if self.calibrator and (whole := self.calibrator.calibration).samples:
            if found.calibration:
                whole = self.calibrator.trimmed(whole + found.calibration())
            found = replace(found, calibration=lambda: whole)
        is_fixed = all(spec.static_shape() is not None for spec in self._model.inputs)
        if found.statistics and is_fixed and not any(p.values for p in self.tally.counts):
            return replace(found, statistics=replace(found.statistics, is_static=True))
        return found
