"""The steps that an INT8 or FP8 build adds to an FP16 one."""

from __future__ import annotations

import logging
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtbuild.api.checkpoints import Checkpoints
from trtbuild.api.recipe import Recipe, Request
from trtbuild.api.spelling import spelt_out
from trtbuild.artifact.quantisation import Quantisation
from trtbuild.calibration.cache import read_cache
from trtbuild.calibration.calibrator import Calibrator
from trtbuild.calibration.picks import Picks
from trtbuild.calibration.sample import Sample
from trtbuild.compiler.quantisation.levels import level_type
from trtbuild.compiler.quantisation.plan import Evidence, plan
from trtbuild.errors import InputError
from trtbuild.model.dependence import analyse
from trtbuild.model.load import Model
from trtbuild.model.structure import all_nodes
from trtbuild.options.build import BuildOptions
from trtbuild.precisions import FP8
from trtbuild.shapes.calibration import Calibration
from trtbuild.shapes.feeds import Feed, point_of
from trtbuild.shapes.ranges import Ranges, nearest_excesses
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)

_LITTLE = 0.5
_FEW = 4


class Quantiser:
    def __init__(self, model: Model, request: Request, recipe: Recipe) -> None:
        """Finish the calibration of a normalised model, or refuse if there is none."""
        self._request, options = request, request.options
        collection, cache = recipe.collection, None
        if options.preprocess and (options.calib_ranges or (options.ranges and not options.calib)):
            raise InputError(
                "--preprocess cannot calibrate from a range file, whose samples are floats",
                hint="build with --data, and give the pictures",
            )
        if options.calib_ranges:
            collection = Collection.read(options.calib_ranges)
            collection.check_model(model.digest, options.calib_ranges)
        elif options.calib:
            cache = read_cache(Path(options.calib))
        stored = collection.calibration if collection else None
        if stored is None and cache is None:
            raise _uncalibrated(request)
        calibrator = Calibrator(spelt_out(model.ir))
        if cache is not None and cache.keys().isdisjoint(
            w.input for w in calibrator.products.values()
        ):
            raise InputError(
                f"{options.calib} has no scale for any layer of {model.path}",
                hint="give the cache that was made from this very ONNX file, or build with --data",
            )
        whole, picked = stored() if stored else Calibration(), recipe.picks or Picks()
        done = calibrator.settled(whole, request.progress)
        self.magnitudes = done.magnitudes
        feeds = [kept.feed for kept in (done.kept or whole.kept).values()]
        feeds = feeds or [sample.feed for sample in picked.samples()]
        self._is_seen = cache is None and not done.kept
        counted = done.counted if cache is None else 0
        self._evidence = Evidence(calibrator.products, done.activations, counted, feeds, cache)
        if self._is_seen:
            log.warning(
                "with one sample, none is held out, so the error that is measured is too low"
            )
        elif 0 < len(done.kept) < _FEW:
            log.warning(
                "the error is measured on only %d of the samples, so give more", len(done.kept)
            )
        if not feeds:
            if options.error_budget is not None:
                raise InputError("--error-budget needs samples", hint="add --data, or leave it out")
            log.warning(
                "with no samples, the error of quantising is not measured; --data gives some"
            )

    def picks(self, model: ir.Model, recipe: Recipe) -> Picks:
        """Return held-out samples for the check, with rows repeated or cut to fit a profile."""
        picks, shape_inputs = Picks(), analyse(model.graph).shape_inputs
        for number, given in enumerate(self._evidence.held_out, 1):
            feeds = given, *(_at_opt_batch(given, profile) for profile in recipe.profiles)
            for feed in feeds:
                if not nearest_excesses(recipe.profiles, point_of(feed, shape_inputs)):
                    picks.offer(Sample(f"held-out sample {number}", feed))
                    break
        return picks

    def plan(self, kept: Checkpoints, spent: float) -> Quantisation:
        """Decide for the model, whose error in FP16 is `spent`."""
        found = plan(kept.exact, kept.rounded, self._evidence, spent, self._request.progress)
        if found.share < _LITTLE:
            left: dict[str | None, float] = {}
            for layer in (layer for layer in found.layers if layer.left):
                left[layer.left] = left.get(layer.left, 0) + layer.share
            log.warning(
                "only %.0f%% of the multiply-adds are quantised, so FP16 may be as fast; "
                "the chief reason that a layer is left: %s",
                100 * found.share,
                max(left, key=left.__getitem__, default="the model has no products"),
            )
        return replace(found, held_out=0) if self._is_seen else found


def _at_opt_batch(feed: Feed, profile: Ranges) -> Feed:
    return {
        name: np.resize(x, profile[name].opt[:1] + x.shape[1:]) if name in profile else x
        for name, x in feed.items()
    }


def say_it_is_quantised(model: ir.Model, options: BuildOptions) -> None:
    """Say which of the options a model that came quantised makes no use of."""
    types = {value.dtype for node in all_nodes(model.graph) for value in node.outputs}
    unused = options.quantising_flags()
    if (level_type(FP8) in types) != (options.number_format == FP8):
        unused.insert(0, f"--precision {options.precision}")
    said = "the model is quantised already, so it keeps its own types and scales, with FP16 around"
    if unused:
        log.warning("%s, in spite of %s", said, " and ".join(unused))
    else:
        log.info("%s", said)


def _uncalibrated(request: Request) -> InputError:
    options = request.options
    ranges, why = options.calib_ranges or options.ranges, "shapes alone tell no values"
    if ranges:
        why = f"{ranges} was not collected on this model with --calibrate, or only from a shape log"
    collect = shlex.join(["trtbuild", "collect", str(request.model), "DATA", "--calibrate"])
    return InputError(
        f"{options.precision.upper()} needs real samples to calibrate on",
        why,
        hint=f"run `{collect}`, and give its range file as "
        f"{'--calib' if options.given_shapes() or options.calib else '--ranges, or --calib'}",
    )
