"""What an engine is made from, by content. Each part has a name, so that a change can be told."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection as Names
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtbuild import plugins, serial
from trtbuild.artifact.bundle import is_bundle
from trtbuild.calibration.data import Data, data_files, items_of
from trtbuild.calibration.image_options import Images
from trtbuild.files import file_digest, joint_digest
from trtbuild.plugins.sources import cuda_sources
from trtbuild.precisions import PRECISIONS
from trtbuild.shapes.statistics import Collection, fits_fp16

FOLDER = Path(plugins.__file__).parent
EXTERNAL = "external data "
OPERATOR = "operator "
ESTIMATES = "estimates"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(serial.plain(value), sort_keys=True).encode()).hexdigest()


def of_model(digests: Mapping[str, str]) -> dict[str, str]:
    """Return a model's parts, from the digests of its file, under "", and its external data."""
    parts = {f"{EXTERNAL}{name}" if name else "model file": d for name, d in digests.items()}
    return {"model": joint_digest(list(digests.values())), **parts}


def of_ranges(
    collection: Collection,
    model_digest: str,
    inputs: Names[str],
    output: Path,
    options: Mapping[str, Any],
) -> dict[str, str]:
    """Return the digests of what a build with those recorded options uses of a range file."""
    used = {n: r for n, r in collection.ranges.items() if n in inputs or is_bundle(output)}
    statistics, counts, fits = collection.statistics, None, None
    calibration: list[str | None] = []
    if statistics and statistics.model_digest == model_digest:
        counts = statistics.histogram if {"profiles", "tune"} & options.keys() else None
        if PRECISIONS[options["precision"]].needs_magnitudes:
            fits = {name: fits_fp16(size) for name, size in statistics.magnitudes.items()}
        calibration = [statistics.calibration] if PRECISIONS[options["precision"]].levels else []
    return {"ranges": digest_of(used), "statistics": digest_of([counts, fits, *calibration])}


def of_data(data: Data) -> str:
    items = items_of(data)
    paths = (
        [i.path if isinstance(i, Images) else i for i in items]
        if isinstance(items, Names)
        else [None]
    )
    found: list[object] = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            return "not in files"
        text = str(os.fspath(path))
        found += [text.partition(".py:")[2], *(file_digest(Path(f)) for f in data_files(text))]
    return digest_of(found)


def of_estimates(are_used: bool) -> dict[str, str]:
    """Return the part of a bundle whose kernels were chosen by their times on Hopper."""
    return {ESTIMATES: "sm90"} if are_used else {}


def of_operators(folders: Names[str]) -> dict[str, str]:
    def sources(folder: str) -> list[str]:
        files = {*cuda_sources(FOLDER, folder), *(FOLDER / folder).glob("*.*")}
        return [file_digest(path) for path in sorted(files) if path.suffix != ".pyc"]

    return {f"{OPERATOR}{folder}": digest_of(sources(folder)) for folder in folders}
