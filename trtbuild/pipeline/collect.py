"""From samples to a range file."""

from __future__ import annotations

import logging
from pathlib import Path

from trtbuild.calibration.run import MAGNITUDE_SAMPLES, calibrate
from trtbuild.calibration.sources import Data
from trtbuild.errors import InputError
from trtbuild.files import PathLike, check_writable, sidecar
from trtbuild.model.load import Model, load_model
from trtbuild.progress import Progress, silent
from trtbuild.shapes.statistics import Collection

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
    """
    if jobs < 1 or not 0 <= shard[0] <= shard[1] > 0:
        raise InputError("--jobs or --shard is out of range", hint="give --jobs 4, or --shard 1/4")
    path = None if output is None else Path(output)
    if path:
        check_writable(path)
        if path.resolve() == Path(model).resolve():
            raise InputError(f"{path} is the model itself", hint="name another output")
    loaded = load_model(model)
    earlier = _earlier(path, loaded) if append and path and path.exists() else None
    partial = path and path.with_name(f"{path.stem}.partial{path.suffix}")
    checkpoints = []

    def keep(seen: Collection, is_last: bool) -> None:
        """An interrupted run does not replace a whole file that it would not have added to."""
        assert path and partial
        target = path if is_last and (append or not path.exists()) else partial
        seen.write(target)
        checkpoints.append(target)
        if is_last:
            log.warning("what was collected so far is in %s", target)

    try:
        collection = calibrate(
            loaded,
            data,
            earlier=earlier,
            magnitude_samples=magnitude_samples,
            jobs=jobs,
            shard=(shard[0] % shard[1], shard[1]),
            keep=keep if path else None,
            progress=progress,
        )
        if path:
            collection.write(path)
            checkpoints.append(path)
    finally:
        if partial and partial in checkpoints and checkpoints[-1] == path:
            partial.unlink(missing_ok=True)
            sidecar(partial).unlink(missing_ok=True)
    return collection


def _earlier(path: Path, model: Model) -> Collection:
    earlier = Collection.read(path)
    hint = "collect without --append, or into another file"
    if earlier.statistics is None:
        log.warning("%s has no statistics, so opt will come from the new samples alone", path)
    elif earlier.statistics.model_digest != model.digest:
        raise InputError(f"{path} was collected on another model than {model.path}", hint=hint)
    return earlier
