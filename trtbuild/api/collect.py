"""From samples to a range file."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from pathlib import Path

from trtbuild import interrupts, ownership
from trtbuild.api.inputs import files_read
from trtbuild.api.spelling import spelt_out
from trtbuild.calibration.data import Data
from trtbuild.calibration.run import MAGNITUDE_SAMPLES, Finish, observe
from trtbuild.errors import InputError
from trtbuild.files import PathLike, locked, sidecar
from trtbuild.model.load import Model, load_model
from trtbuild.progress import Progress, silent
from trtbuild.shapes.statistics import Collection, calibration_file, is_calibration

log = logging.getLogger(__name__)


def collect(
    model: PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    append: bool = False,
    magnitude_samples: int | None = MAGNITUDE_SAMPLES,
    jobs: int = 1,
    shard: tuple[int, int] = (0, 1),
    calibrate: bool = False,
    progress: Progress = silent,
) -> Collection:
    """Run `model` on `data`, and return every tensor's range.

    Args:
        output: The range file to write. The statistics go beside it.
        append: Add to what `output` holds already.
        magnitude_samples: How many samples that repeat a shape are still run, for their
            magnitudes. None runs them all.
        jobs: How many samples run at once.
        shard: (i, n) takes every n-th sample. Shards may be numbered from 0 or from 1.
        calibrate: Also keep what INT8 and FP8 need, with a few whole samples, in a third file.
    """
    if jobs < 1 or not 0 <= shard[0] <= shard[1] > 0:
        raise InputError("--jobs or --shard is out of range", hint="give --jobs 4, or --shard 1/4")
    path = None if output is None else Path(output)
    ownership.check_outputs([(path, ownership.RANGES)], files_read(model, data=[data]))
    if path and calibrate:
        ownership.require_ours(calibration_file(path), is_calibration)
    loaded = load_model(model)
    store = _Store(path, loaded, append, calibrate) if path else None
    settings = magnitude_samples, jobs, (shard[0] % shard[1], shard[1])
    keep = store.keep if store else None
    instead = spelt_out(loaded.ir)
    finish = observe(loaded, data, progress, *settings, keep, instead=instead, calibrate=calibrate)
    collection = store.write(finish) if store else finish(None)
    if calibrate and not collection.calibration:
        log.warning("nothing is calibrated, as a shape log holds no data; give real samples")
    return collection


class _Store:
    """The range file, and the checkpoints on the way to it."""

    def __init__(self, path: Path, model: Model, append: bool, calibrate: bool) -> None:
        self._path, self._model, self._append = path, model, append
        self._partial: Path | None = None
        if (earlier := self._earlier()) and earlier.statistics is None:
            log.warning("%s has no statistics, so opt will come from the new samples alone", path)
        if earlier and earlier.calibration:
            earlier.calibration()  # If it is lost, that shows before the run.
        if earlier and bool(earlier.calibration) != calibrate:
            left_out = "its earlier" if calibrate else "the new"
            log.warning("the calibration of %s leaves out %s samples", path, left_out)

    def _earlier(self) -> Collection | None:
        if not self._append or not self._path.exists():
            return None
        earlier = Collection.read(self._path)
        if earlier.statistics and earlier.statistics.model_digest != self._model.digest:
            raise InputError(
                f"{self._path} was collected on another model than {self._model.path}",
                hint="collect without --append, or into another file",
            )
        return earlier

    def keep(self, finish: Finish, is_last: bool) -> None:
        """Write a checkpoint, which replaces no file that the run would not have added to."""
        if is_last and (self._append or not self._path.exists()):
            self.write(finish)
        else:
            self._partial = self._partial or ownership.unused_name(self._path, "partial")
            finish(self._earlier()).write(self._partial)
        if is_last:
            log.warning("what was collected so far is in %s", self._partial or self._path)

    def write(self, finish: Finish) -> Collection:
        """Write the range file, reading it again first, as others may have appended to it."""
        with locked(self._path) if self._append else nullcontext(), interrupts.held():
            collection = finish(self._earlier())
            collection.write(self._path)
            if partial := self._partial:
                calibration = filter(is_calibration, [calibration_file(partial)])
                for checkpoint in (partial, sidecar(partial), *calibration):
                    checkpoint.unlink(missing_ok=True)
            self._partial = None
        return collection
