"""Settle a build's profiles, and make the graph's inputs agree with them."""

from __future__ import annotations

import functools
import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtbuild.api.recipe import Recipe
from trtbuild.api.spelling import spelt_out
from trtbuild.calibration.picks import Picks
from trtbuild.calibration.sources import Samples
from trtbuild.compiler.analysis.headroom import Widener
from trtbuild.compiler.analysis.relations import (
    Fitted,
    Relation,
    fit_profiles,
    learn_relations,
    may_be_related,
    obeying,
    pooled,
)
from trtbuild.compiler.analysis.runnable import Runnable
from trtbuild.compiler.normalise import normalise
from trtbuild.errors import InputError
from trtbuild.model.dependence import analyse
from trtbuild.model.edit import clone
from trtbuild.model.load import Model
from trtbuild.model.structure import name_of
from trtbuild.options.build import BuildOptions
from trtbuild.progress import Progress
from trtbuild.shapes.profiles import MissingShapesError, profile_from_ranges, profile_from_shapes
from trtbuild.shapes.ranges import CORNERS, Point, Ranges, nearest_excesses, varies
from trtbuild.shapes.signature import TensorSpec, dynamic_axes
from trtbuild.shapes.splitting import split
from trtbuild.shapes.statistics import Collection, Statistics
from trtbuild.verification.sensitivity import is_quantised

log = logging.getLogger(__name__)


def settle_shapes(
    model: Model, options: BuildOptions, recipe: Recipe, progress: Progress
) -> tuple[Recipe, Callable[[], object]]:
    """Normalise the model, and return the recipe with its profiles, and a check that they run."""
    picks = recipe.picks or Picks()
    is_picking = options.is_checked and not recipe.picks
    from_data = picks if is_picking and options.verify_data is None else None
    collection = recipe.collection or _collection(model, options, progress, from_data)
    if collection and collection.statistics and collection.statistics.model_digest != model.digest:
        log.warning(
            "%s was collected on another model, so its statistics are not used; collect again",
            options.ranges or "the range file",
        )
        collection = Collection(collection.ranges)
    if recipe.profiles:
        profiles = list(recipe.profiles)
        declare_inputs(model, recipe.inputs)
    else:
        profiles = _given(model, options, collection)
    for value in model.ir.graph.inputs:
        if value.shape is None:  # TensorRT needs the rank.
            rank = len(profiles[0][name_of(value)].opt)
            value.shape = ir.Shape(f"{value.name}[{axis}]" for axis in range(rank))

    progress("Checking the profile", 0, None)
    normalise(model.ir)
    original = clone(model.ir)
    runnable = functools.cache(lambda: Runnable(spelt_out(original)))

    def check() -> None:
        for profile in profiles:
            runnable().check(profile)

    if not (recipe.profiles or profiles[1:]):
        fitted = _fitted(original, runnable, profiles[0], collection)
        profiles = [profile for profile, _ in fitted]
        if options.batch or options.headroom_share() or options.profiles != 1:
            check()
            profiles = [_widened(model, runnable(), *pair, options) for pair in fitted]
        if not fitted[1:]:
            profiles = [obeying(p, fitted[0][1]) for p in _split(profiles[0], options, collection)]
        elif options.profiles not in (1, "auto", len(fitted)):
            log.warning("there are %d profiles, as the model's shapes call for those", len(fitted))
    if is_picking and options.verify_data is not None:
        _pick(model, options, profiles, picks)
    recipe = replace(recipe, collection=collection, profiles=profiles)
    return replace(recipe, inputs=model.inputs, picks=picks), check


def _pick(model: Model, options: BuildOptions, profiles: list[Ranges], picks: Picks) -> None:
    shape_inputs = analyse(model.ir.graph).shape_inputs
    for sample in Samples(options.samples(options.verify_data) or (), model.inputs, shape_inputs):
        if nearest_excesses(profiles, point := sample.point(shape_inputs)):
            raise InputError(
                f"{sample.source} is outside the engine's profile: {point}",
                hint="leave it out of --verify-data, or widen the profile",
            )
        picks.offer(sample)


def declare_inputs(model: Model, inputs: Sequence[TensorSpec]) -> None:
    for value, spec in zip(model.ir.graph.inputs, inputs, strict=True):
        value.shape = None if spec.shape is None else ir.Shape(spec.shape)


def _given(model: Model, options: BuildOptions, collection: Collection | None) -> list[Ranges]:
    shape_inputs = analyse(model.ir.graph).shape_inputs
    if collection is not None:
        if collection.statistics:
            _separate_unequal_axes(model, collection.statistics)
        source = str(options.ranges or "the data")
        return [profile_from_ranges(model.inputs, shape_inputs, collection.ranges, source)]
    try:
        given = options.given_shapes() or [{}]
        return [profile_from_shapes(model.inputs, shape_inputs, corners) for corners in given]
    except MissingShapesError as error:
        raise InputError(
            error.message,
            *error.details,
            hint=f"run `trtbuild collect {shlex.quote(str(model.path))} DATA`, and build with "
            "--ranges shape_range_info.pbtxt; or give --min-shapes, --opt-shapes, --max-shapes",
        ) from error


def _fitted(
    model: ir.Model,
    runnable: Callable[[], Runnable],
    profile: Ranges,
    collection: Collection | None,
) -> Fitted:
    """Return the profile, or others for the same samples if its axes depend on each other."""
    statistics = collection and collection.statistics
    counts = statistics.counts() if statistics else {}
    points = [*counts] or [Point.at(profile, "opt")]
    corners = [Point.at(profile, corner) for corner in CORNERS]
    wider = pooled(model.graph, profile)
    is_related = wider != profile or may_be_related(model.graph, profile, [*points, *corners])
    if not (collection and is_related):
        return [(profile, [])]
    relations = learn_relations(model := runnable().model, runnable().dry_run, points)
    # A range file may be wider than its samples, so it comes first.
    for ranges, own in ((wider, relations), (profile, relations), (profile, [])):
        whole = obeying(ranges, own)
        if not any(runnable().fault(Point.at(whole, corner)) for corner in CORNERS):
            fitted = [(whole, own)]
            break
    else:
        fitted = (fit_profiles(model, runnable(), counts) if counts else None) or [(profile, [])]
    for relation in dict.fromkeys(relation for _, own in fitted for relation in own):
        log.info("the profile obeys: %s", relation)
    if fitted[1:]:
        log.info("no one profile that runs holds all the samples, so there are %d", len(fitted))
    return fitted


def _widened(
    model: Model,
    runnable: Runnable,
    profile: Ranges,
    relations: list[Relation],
    options: BuildOptions,
) -> Ranges:
    widener, batch = Widener(model.ir, runnable, profile, relations), options.batch_range()
    fixed = widener.set_batch(*batch) if batch else []
    runnable.check(widener.profile)
    if share := options.headroom_share():
        if not varies([profile]):
            log.warning("--headroom widens nothing, as no axis varied")
        widener.add_headroom(share, fixed)
    return widener.profile


def _split(profile: Ranges, options: BuildOptions, collection: Collection | None) -> list[Ranges]:
    if options.profiles == 1:
        return [profile]
    if collection is None or collection.statistics is None:
        if options.profiles == "auto":
            log.warning("there is one profile, as no statistics say which shapes are common")
            return [profile]
        raise InputError(
            "--profiles needs to know how often each shape occurs",
            hint="build with --data, or with --ranges from `trtbuild collect`",
        )
    count = None if options.profiles == "auto" else options.profiles
    return split(profile, collection.statistics.counts(), count)


def _collection(
    model: Model, options: BuildOptions, progress: Progress, picks: Picks | None
) -> Collection | None:
    if (data := options.samples()) is not None:
        from trtbuild.calibration.run import MAGNITUDE_SAMPLES, observe

        instead, calibrate = spelt_out(model.ir), needs_calibration(model.ir, options)
        repeats = 0 if calibrate else MAGNITUDE_SAMPLES  # Calibrating measures magnitudes too.
        finish = observe(
            model, data, progress, repeats, picks=picks, instead=instead, calibrate=calibrate
        )
        return finish(None)
    return None


def needs_calibration(model: ir.Model, options: BuildOptions) -> bool:
    return options.number_format.levels is not None and not is_quantised(model.graph)


def _separate_unequal_axes(model: Model, statistics: Statistics) -> None:
    """Rename axes that share a name but not their sizes, as TensorRT would hold them equal."""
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
