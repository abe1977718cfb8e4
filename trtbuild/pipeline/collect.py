"""From samples to a range file."""

from __future__ import annotations

import logging
from pathlib import Path

from trtbuild.calibration.run import MAGNITUDE_SAMPLES, calibrate
from trtbuild.calibration.sources import Data
from trtbuild.errors import InputError
from trtbuild.files import PathLike, check_writable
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
    progress: Progress = silent,
) -> Collection:
    """Run `model` on `data`, and return every tensor's range.

    Args:
        output: The range file to write. The statistics go beside it.
        append: Add to what `output` holds already.
        magnitude_samples: How many samples that repeat a shape are still run, for their
            magnitudes. None runs them all.
    """
    path = None if output is None else Path(output)
    if path:
        check_writable(path)
        if path.resolve() == Path(model).resolve():
            raise InputError(f"{path} is the model itself", hint="name another output")
    loaded = load_model(model)
    earlier = _earlier(path, loaded) if append and path and path.exists() else None
    collection = calibrate(
        loaded, data, earlier=earlier, magnitude_samples=magnitude_samples, progress=progress
    )
    if path:
        collection.write(path)
    return collection


def _earlier(path: Path, model: Model) -> Collection:
    earlier = Collection.read(path)
    hint = "collect without --append, or into another file"
    if earlier.statistics is None:
        log.warning("%s has no statistics, so opt will come from the new samples alone", path)
    elif earlier.statistics.model_digest != model.digest:
        raise InputError(f"{path} was collected on another model than {model.path}", hint=hint)
    return earlier
