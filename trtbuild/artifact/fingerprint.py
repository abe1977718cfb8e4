"""What an engine is made from, by content. Each part has a name, so that a change can be told."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection as Names
from collections.abc import Mapping
from pathlib import Path

from trtbuild import __version__, records
from trtbuild.artifact.bundle import is_bundle
from trtbuild.calibration.image_options import Images
from trtbuild.calibration.sources import data_files, items_of
from trtbuild.files import file_digest, joint_digest
from trtbuild.options import BuildOptions
from trtbuild.plugins.compiler import FOLDER
from trtbuild.shapes.statistics import Collection, Statistics, fits_fp16

EXTERNAL = "external data "
OPERATOR = "operator "


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(records.encode(value), sort_keys=True).encode()).hexdigest()


def of_model(digests: Mapping[str, str]) -> dict[str, str]:
    """From the digests of its file, under "", and of its external data."""
    parts = {f"{EXTERNAL}{name}" if name else "model file": d for name, d in digests.items()}
    return {"model": joint_digest(list(digests.values())), **parts}


def of_request(
    model_digest: str,
    inputs: Names[str],
    output: Path,
    options: BuildOptions,
    ranges: Collection | None,
) -> dict[str, str]:
    """`ranges` is what `options.ranges` holds. Only what the build would use of it counts."""
    parts = {"trtbuild": __version__, "options": digest_of([is_bundle(output), options.recorded()])}
    for library in options.plugin_libraries:
        parts[f"plugin library {os.path.basename(library)}"] = file_digest(Path(library))
    if options.data is not None:
        parts["data"] = _of_data(options)
    if ranges is not None:
        used = {n: r for n, r in ranges.ranges.items() if n in inputs or is_bundle(output)}
        parts["ranges"] = digest_of(used)
        is_own = ranges.statistics and ranges.statistics.model_digest == model_digest
        parts["statistics"] = digest_of(_used(ranges.statistics if is_own else None, options))
    return parts


def _used(statistics: Statistics | None, options: BuildOptions) -> object:
    if statistics is None:
        return None, None
    needs_counts = options.profiles != 1 or options.tune
    fits = {name: fits_fp16(size) for name, size in statistics.magnitudes.items()}
    return (
        statistics.histogram if needs_counts else None,
        fits if options.precision == "fp16" else None,
    )


def _of_data(options: BuildOptions) -> str:
    items = items_of(options.data) if options.data is not None else ()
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


def of_operators(folders: Names[str]) -> dict[str, str]:
    def sources(folder: str) -> list[str]:
        files = [*FOLDER.glob("*.cuh"), *(FOLDER / folder).glob("*.*")]
        return [file_digest(path) for path in sorted(files) if path.suffix != ".pyc"]

    return {f"{OPERATOR}{folder}": digest_of(sources(folder)) for folder in folders}
