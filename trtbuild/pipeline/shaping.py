"""Settle a build's profile, and make the graph's inputs agree with it."""

from __future__ import annotations

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtbuild.errors import InputError
from trtbuild.model.dependence import analyse
from trtbuild.model.load import Model
from trtbuild.model.structure import name_of
from trtbuild.pipeline.options import BuildOptions
from trtbuild.progress import Progress
from trtbuild.shapes.profiles import MissingShapesError, profile_from_ranges, profile_from_shapes
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import dynamic_axes
from trtbuild.shapes.statistics import Collection, Statistics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shaping:
    profile: Ranges
    collection: Collection
    """Empty for shapes given by hand. Its statistics, if any, are of this very model."""


def settle_shapes(model: Model, options: BuildOptions, progress: Progress) -> Shaping:
    shape_inputs = analyse(model.ir.graph).shape_inputs
    collection = _collection(model, options, progress)
    if collection is None:
        collection = Collection({})
        try:
            profile = profile_from_shapes(model.inputs, shape_inputs, options.given_shapes())
        except MissingShapesError as error:
            raise InputError(
                error.message,
                *error.details,
                hint=f"run `trtbuild collect {shlex.quote(str(model.path))} DATA`, and build with "
                "--ranges shape_range_info.pbtxt; or give --min-shapes, --opt-shapes, --max-shapes",
            ) from error
    else:
        if collection.statistics:
            _separate_unequal_axes(model, collection.statistics)
        source = str(options.ranges or "the data")
        profile = profile_from_ranges(model.inputs, shape_inputs, collection.ranges, source)
    for value in model.ir.graph.inputs:
        if value.shape is None:  # TensorRT needs the rank.
            rank = len(profile[name_of(value)].opt)
            value.shape = ir.Shape(f"{value.name}[{axis}]" for axis in range(rank))
    return Shaping(profile, collection)


def _collection(model: Model, options: BuildOptions, progress: Progress) -> Collection | None:
    if options.data is not None:
        from trtbuild.calibration.run import calibrate

        return calibrate(model, options.data, progress=progress)
    if options.ranges is None:
        return None
    collection = Collection.read(Path(options.ranges))
    if collection.statistics and collection.statistics.model_digest != model.digest:
        log.warning(
            "%s was collected on another model, so its statistics are not used; collect again",
            options.ranges,
        )
        return Collection(collection.ranges)
    return collection


def _separate_unequal_axes(model: Model, statistics: Statistics) -> None:
    """Exporters reuse names such as `sequence`. TensorRT would hold the model to them."""
    values = {value.name: value for value in model.ir.graph.inputs}
    for dim, axes in dynamic_axes(model.inputs).items():
        groups: dict[tuple[int, ...], list[tuple[str, int]]] = {}
        for name, index in axes:
            sizes = tuple(entry.shapes[name][index] for entry in statistics.histogram)
            groups.setdefault(sizes, []).append((name, index))
        if len(groups) > 1:
            log.warning("the axes named '%s' differ in the samples, so they are set apart", dim)
        for number, group in list(enumerate(groups.values()))[1:]:
            for name, index in group:
                dims = list(values[name].shape or ())
                values[name].shape = ir.Shape(
                    [*dims[:index], f"{dim}.{number}", *dims[index + 1 :]]
                )
