"""Whether some samples lie within a range file's bounds, or an engine's. It needs no GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtbuild.artifact.storage import ENGINE_SUFFIXES, read_manifest
from trtbuild.calibration import shape_logs
from trtbuild.calibration.arrays import read_arrays
from trtbuild.calibration.data import LOADER, Data, Item, data_files, items_of
from trtbuild.calibration.finding import LOG_SUFFIXES
from trtbuild.calibration.image_options import Images
from trtbuild.calibration.loaders import Loader
from trtbuild.calibration.sources import Samples
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.progress import Progress, silent
from trtbuild.shapes.merging import Cover, cover
from trtbuild.shapes.profiles import profile_from_ranges
from trtbuild.shapes.ranges import Point, Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection


def covers(
    source: PathLike, data: Data, *, model: PathLike | None = None, progress: Progress = silent
) -> Cover:
    """Return how far the samples lie within a range file's bounds, or an engine's.

    `model` says which records are inputs, where neither statistics nor the samples do.
    """
    path, items = Path(source), list(items_of(data))
    if path.suffix.lower() in ENGINE_SUFFIXES:
        manifest = read_manifest(path)
        profiles = manifest.profiles
        inputs = manifest.inputs
    else:
        inputs, profiles = _from_ranges(path, items, model)
    shape_inputs = [name for name, bounds in profiles[0].items() if bounds.values]
    samples, counts = Samples(items, inputs, shape_inputs), Counter[Point]()
    for done, sample in enumerate(samples, 1):
        counts[sample.point(shape_inputs)] += sample.count
        progress("Reading", done, samples.total)
    return cover(profiles, counts)


def models_profile(
    model: PathLike, collection: Collection, path: Path
) -> tuple[list[TensorSpec], Ranges]:
    """Return the model's inputs, and their records in the range file at `path`."""
    from trtbuild.model.dependence import analyse
    from trtbuild.model.load import load_model

    loaded = load_model(model)
    shape_inputs = analyse(loaded.ir.graph).shape_inputs
    return loaded.inputs, profile_from_ranges(
        loaded.inputs, shape_inputs, collection.ranges, str(path)
    )


def _from_ranges(
    path: Path, items: Sequence[Item], model: PathLike | None
) -> tuple[list[TensorSpec], list[Ranges]]:
    collection = Collection.read(path)
    if model:
        inputs, profile = models_profile(model, collection, path)
        return inputs, [profile]
    names = collection.inputs or (_keys(items[0], list(collection.ranges)) if items else [])
    records = {name: collection.ranges[name] for name in names if name in collection.ranges}
    if not records:
        raise InputError(f"cannot tell which records of {path} are the inputs", hint="give --model")
    inputs = [
        # The channels are fixed, so that pictures can be laid out. Other axes are only compared.
        TensorSpec(name, "unknown", tuple(
            low if low == high == 3 else f"{name}[{axis}]"
            for axis, (low, high) in enumerate(zip(r.min, r.max, strict=False))
        ) if not r.values else r.opt or (len(r.values.opt),))
        for name, r in records.items()
    ]  # fmt: skip
    with_values = [name for name, bounds in records.items() if bounds.values]
    return inputs, [profile_from_ranges(inputs, with_values, records, str(path))]


def _keys(item: object, known: Sequence[str]) -> list[str]:
    """Return the names in the first sample."""
    item = item.path if isinstance(item, Images) else item
    if isinstance(item, str | Path):
        file = data_files(str(item))[0]
        if match := LOADER.fullmatch(str(item)):
            item = next(iter(Loader(Path(file), match[2] or "load_data")), None)
        elif file.lower().endswith(LOG_SUFFIXES):
            row = next(shape_logs.rows(Path(file), known), (0, {}))[1]
            item = {shape_logs.column(heading, known): None for heading in row}
        elif file.lower().endswith(".npz"):
            item = read_arrays(file)
    return list(item) if isinstance(item, Mapping) else list(known) if len(known) == 1 else []
