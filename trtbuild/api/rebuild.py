"""An engine that grows to take a shape outside its profiles."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import declare_inputs
from trtbuild.api.spelling import spelt_out
from trtbuild.api.staging import StagedEngine, staging_folder
from trtbuild.api.verify import verify
from trtbuild.api.warming import with_compiled
from trtbuild.artifact import fingerprint
from trtbuild.artifact.edges import Edges
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import read_manifest
from trtbuild.compiler.analysis.headroom import Widener
from trtbuild.compiler.analysis.relations import learn_relations, may_be_related, obeying
from trtbuild.compiler.analysis.runnable import Runnable
from trtbuild.compiler.edges import apply_edges
from trtbuild.compiler.normalise import normalise
from trtbuild.errors import CheckError, InputError
from trtbuild.files import PathLike, locked
from trtbuild.limits import MAX_GROWTH
from trtbuild.model.load import Model, load_model
from trtbuild.options.build import BuildOptions
from trtbuild.progress import silent
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.shapes.ranges import (
    Point,
    Range,
    Ranges,
    corner_points,
    envelope,
    excesses,
    nearest_excesses,
)
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)
_REMADE = (
    "profiles", "segments", "buffers", "outputs", "kernels", "fusions", "coverage", "regions",
    "batched", "unbatched_because", "format", "learnt", "host_cost", "origins", "warm", "tiles",
    "compiled",
)  # fmt: skip


def source_model(engine: Path, manifest: Manifest) -> Model:
    path = engine.parent / manifest.sources.get("model", "")
    hint = "an engine is rebuilt from the model that it was built from; run `trtbuild build` again"
    if not path.is_file():
        raise InputError(f"the model of {engine} is not at {path}", hint=hint)
    model = load_model(path)
    if model.digest != manifest.fingerprint.get("model"):
        raise InputError(f"{path} has changed since {engine} was built", hint=hint)
    apply_edges(model, manifest.edges)
    return model


def grow(
    engine: Path,
    point: Point,
    *,
    max_growth: float = MAX_GROWTH,
    device: int = 0,
    plugin_libraries: Sequence[PathLike] = (),
    accept: Callable[[Path], None] = lambda staged: None,
) -> bool:
    """Rebuild `engine` to hold `point`, unless another process just has. Returns whether it built.

    `accept` is shown the new engine before that replaces the old, and may raise.
    """
    with locked(engine):
        old = read_manifest(engine)
        if not nearest_excesses(old.profiles, point):
            accept(engine)
            return False
        model = source_model(engine, old)
        first = old.grown_from or Point.at(envelope(old.profiles), "max").volume
        number, whole, grown = _grown(model, old, point, max_growth * first)
        profiles = [*old.profiles]
        profiles[number] = envelope([profiles[number], grown])
        log.info("rebuilding %s for %s, up to %s", engine, point, Point.at(grown, "max"))
        recipe = replace(Recipe.of(old), profiles=profiles)
        options = _options(old, device, plugin_libraries)
        with _rebuilt(engine, model, replace(old, grown_from=first), recipe, options) as staged:
            accept(staged.path)
            new = staged.manifest
            if ranges := _range_file(engine, old):
                sides = ((old.edges or Edges()).ranges(r, in_model=True) for r in (whole, grown))
                before, after = (
                    fingerprint.of_ranges(state, model.digest, whole, engine, old.options)["ranges"]
                    for state in _extend_ranges(ranges, *sides)
                )
                if before == old.fingerprint.get("ranges"):  # One that was stale stays so.
                    new = replace(
                        new, fingerprint=new.fingerprint | {"ranges": after}, ranges_digest=None
                    )
            staged.write(engine, new)
    return True


def grow_inside(
    engine: Path,
    loaded: Manifest,
    error: OutOfRangeError,
    *,
    max_growth: float = MAX_GROWTH,
    device: int = 0,
    plugin_libraries: Sequence[PathLike] = (),
    accept: Callable[[Path], None] = lambda staged: None,
) -> bool:
    """Like `grow`, for a call whose data made a size inside `loaded` too large."""
    with locked(engine):
        old, factor = read_manifest(engine), 2 ** math.ceil(math.log2(error.factor or 1))
        if old.learnt != loaded.learnt:
            accept(engine)
            return False
        if (growth := (old.learnt_growth or 1) * factor) > max_growth:
            raise OutOfRangeError(
                f"the engine will not grow to {growth} times the sizes that it was built for",
                *error.details,
                hint="if such calls are meant, raise --max-growth",
            )

        def wider(bounds: Range) -> Range:
            if bounds.values:
                return replace(bounds, values=wider(bounds.values))
            pairs = zip(bounds.min, bounds.max, strict=True)
            return replace(
                bounds, max=tuple(high * factor if low < high else high for low, high in pairs)
            )

        log.info("rebuilding %s, as %s", engine, error.details[0])
        recipe = replace(
            Recipe.of(old), learnt={n: wider(r) for n, r in (old.learnt or {}).items()}
        )
        model, options = source_model(engine, old), _options(old, device, plugin_libraries)
        with _rebuilt(engine, model, replace(old, learnt_growth=growth), recipe, options) as staged:
            if staged.manifest.learnt == old.learnt:  # The model does not run at larger sizes.
                raise error
            accept(staged.path)
            staged.write(engine, staged.manifest)
    return True


def _options(old: Manifest, device: int, plugin_libraries: Sequence[PathLike]) -> BuildOptions:
    return replace(BuildOptions.of(old, plugin_libraries), device=device)


def _range_file(engine: Path, manifest: Manifest) -> Path | None:
    return engine.parent / manifest.sources["ranges"] if "ranges" in manifest.sources else None


@contextmanager
def _rebuilt(
    engine: Path, model: Model, old: Manifest, recipe: Recipe, options: BuildOptions
) -> Iterator[StagedEngine]:
    ranges = _range_file(engine, old)
    collected = Collection.read(ranges) if ranges and ranges.exists() else None
    collected = (old.edges or Edges()).for_engine(collected)
    with staging_folder(model.path, engine, options, silent) as staging:
        staged = with_compiled(staging, staging.build(replace(recipe, collection=collected)))
        made = {name: getattr(staged.manifest, name) for name in _REMADE}
        parts = {n: part for n, part in old.fingerprint.items() if n != fingerprint.ESTIMATES}
        is_estimated = fingerprint.ESTIMATES in staged.manifest.fingerprint  # On this GPU.
        made["fingerprint"] = parts | fingerprint.of_estimates(is_estimated)
        checked = old.checked and replace(old.checked, gpu=None, gpu_error=None)
        staged = replace(staged, manifest=replace(old, **made, checked=checked))
        if old.verified:
            _verify_corners(staged.path, model.path, old.verified.tolerance, options)
        yield staged


def _grown(model: Model, old: Manifest, point: Point, ceiling: float) -> tuple[int, Ranges, Ranges]:
    """Return which profile to widen, the ranges that it stands for, and what those become."""
    declare_inputs(model, old.inputs)
    normalise(model.ir)
    runnable, number, whole = Runnable(spelt_out(model.ir)), -1, envelope(old.profiles[::-1])
    if old.profiles[1:] and runnable.fault(Point.at(whole, "max")):  # Then they must stay apart.
        whole = min(old.profiles, key=lambda profile: len(excesses(profile, point)))
        number = old.profiles.index(whole)
    points = [*corner_points([whole]), point]
    is_related = may_be_related(model.ir.graph, whole, points)
    relations = learn_relations(runnable.model, runnable.dry_run, points) if is_related else []
    just = {name: bounds.widened(point.range_of(name)) for name, bounds in whole.items()}
    just = obeying(just, relations)
    if Point.at(just, "max").volume > ceiling:
        raise OutOfRangeError(
            f"the engine will not grow to take {point}",
            f"its inputs would hold {Point.at(just, 'max').volume:,} elements, "
            f"and the ceiling is {int(ceiling):,}",
            hint="if such calls are meant, raise --max-growth",
        )
    if fault := runnable.fault(point):
        raise InputError(f"the model does not run at {point}", fault, hint="check that input")
    widener = Widener(model.ir, runnable, whole, relations)
    widener.double_to(point)
    is_allowed = Point.at(widener.profile, "max").volume <= ceiling
    return number, whole, widener.profile if is_allowed else just


def _verify_corners(engine: Path, model: Path, tolerance: float, options: BuildOptions) -> None:
    libraries = options.plugin_libraries
    result = verify(
        engine,
        None,
        model=model,
        tolerance=tolerance,
        device=options.device,
        plugin_libraries=libraries,
    )
    if not result:
        raise CheckError(
            "the rebuilt engine does not pass, so the old one stays",
            *result.faults()[:5],
            hint="collect such samples, and run `trtbuild build --verify`",
        )


def _extend_ranges(path: Path, before: Ranges, after: Ranges) -> tuple[Collection, Collection]:
    """Move only the bounds that grew: the engine's others may hold headroom.

    Returns what the file held, and what it holds now.
    """

    def moved(stored: Range, old: Range, new: Range) -> Range:
        low = [
            min(s, n) if n != o else s
            for s, o, n in zip(stored.min, old.min, new.min, strict=False)
        ]
        high = [
            max(s, n) if n != o else s
            for s, o, n in zip(stored.max, old.max, new.max, strict=False)
        ]
        values = stored.values
        if values and old.values and new.values:
            values = moved(values, old.values, new.values)
        return Range(tuple(low), stored.opt, tuple(high), values)

    with locked(path):
        known = Collection.read(path) if path.exists() else Collection(before)
        changed = {
            name: moved(known.ranges.get(name, bounds), bounds, after[name])
            for name, bounds in before.items()
            if after[name] != bounds
        }
        extended = replace(known, ranges=known.ranges | changed)
        extended.write(path)
    return known, extended
