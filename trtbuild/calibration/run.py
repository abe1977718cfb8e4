"""The calibration run."""

from __future__ import annotations

import tempfile
import zlib
from pathlib import Path

from trtbuild.calibration.probe import Probe
from trtbuild.calibration.sources import Data, Sample, Samples
from trtbuild.calibration.spread import Spread
from trtbuild.calibration.tally import Tally
from trtbuild.cpu.ort import RunError
from trtbuild.model.dependence import analyse
from trtbuild.model.load import Model
from trtbuild.progress import Progress, silent
from trtbuild.shapes.feeds import point_of, synthesise
from trtbuild.shapes.statistics import Collection

MAGNITUDE_SAMPLES = 64


def calibrate(
    model: Model,
    data: Data,
    *,
    earlier: Collection | None = None,
    magnitude_samples: int | None = MAGNITUDE_SAMPLES,
    progress: Progress = silent,
) -> Collection:
    """Run each new combination of input shapes, and up to `magnitude_samples` of the repeats.

    Every sample runs if that is None, or if any shape depends on the data.
    """
    samples = Samples(data, model.inputs)
    progress("Loading the model", 0, None)
    dependence = analyse(model.ir.graph)
    probe, tally = Probe(model.ir), Tally()

    def run(sample: Sample) -> None:
        point = point_of(sample.feed, dependence.shape_inputs)
        try:
            seen = probe.observe(sample.feed)
        except RunError as error:
            raise RunError(
                f"the model does not run on {sample.source}: {point}",
                *error.details,
                hint=error.hint,
            ) from error
        ticket = 0
        if dependence.on_data:
            for array in sample.feed.values():
                ticket = zlib.crc32(array.tobytes(), ticket)
        tally.add(point, seen, ticket)

    with tempfile.TemporaryDirectory(prefix="trtbuild-") as folder:
        repeats = Spread(Path(folder), magnitude_samples or 1)
        for done, sample in enumerate(samples, 1):
            point = point_of(sample.feed, dependence.shape_inputs)
            tally.counts[point] += 1
            if dependence.on_data or magnitude_samples is None or not tally.has_run(point):
                run(sample)
            elif magnitude_samples:
                repeats.offer(sample)
            progress("Collecting", done, samples.total)
        for done, sample in enumerate(repeats, 1):
            run(sample)
            progress("Measuring magnitudes", done, len(repeats))
    return tally.finish(
        model.digest, earlier, lambda point: probe.observe(synthesise(model.inputs, point))
    )
